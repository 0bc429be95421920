"""What `report` returns."""

from collections import Counter
from dataclasses import dataclass, field, fields

from torch import nn

from . import backends, models, patches, quantization
from .diffusion import supported
from .diffusion.network import NetworkRuntime
from .generation.shared_engine import GenerationRuntime
from .parallel import world
from .patches.sharding import SHARDING
from .quantization import checkpoints
from .runtime.base import IS_OPTIMIZED, Runtime, runtimes_of
from .runtime.stock_calls import device_of


@dataclass
class Report:
    device: str
    dtype: str
    mode: str
    patched: dict[str, int] = field(default_factory=dict)  # class: layers
    left: dict[str, str] = field(default_factory=dict)  # layer: why
    ranks: int = 1
    sharded: list[str] = field(default_factory=list)
    fp8: str = "off"  # or "measuring" or "quantized", which then goes for the layers below
    quantized: list[str] = field(default_factory=list)
    not_quantized: dict[str, str] = field(default_factory=dict)  # layer: why
    graphs_built: int = 0
    graphs_live: int = 0
    replays: int = 0
    evictions: int = 0
    fast_calls: int = 0
    decode_steps: int = 0
    tiles_encoded: int = 0
    tokens_reused: int = 0  # of prompts, from the prefix cache
    prefix_bytes: int = 0
    slow_calls: dict[str, int] = field(default_factory=dict)  # why: calls
    kv_cache_bytes: int = 0
    preemptions: int = 0
    obstacle: str | None = None  # why the model's main part is not on the fast path
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    draft_acceptance_rate: float | None = None  # None with no drafts
    native_kernels: str | None = None  # for generation or diffusion on a CPU: "on", or "off" with the reason
    narrow_weight_bytes: int = 0  # of the 16-bit copies that those read
    checkpoint: str | None = None  # for a quantized one: its format, and what became of its layers
    unpacking_bytes: int = 0  # that its unpacked layers take beyond their size in the files, before any sharding
    skipped_steps: int = 0  # by a step cache; each guidance pass counts

    def __str__(self) -> str:
        names = [entry.name for entry in fields(self) if entry.name != "obstacle"]
        names = [name for name in names if self.draft_tokens or "draft" not in name]
        names = [name for name in names if self.native_kernels or not name.startswith(("native", "narrow"))]
        names = [name for name in names if self.checkpoint or name not in ("checkpoint", "unpacking_bytes")]
        names = [name for name in names if self.skipped_steps or name != "skipped_steps"]
        lines = [f"{name.replace('_', ' ') + ':':<15} {_summary(getattr(self, name))}" for name in names]
        return "\n".join([self._verdict(), *lines])

    def _verdict(self) -> str:
        if self.obstacle:
            return f"Not on the fast path: {self.obstacle}."
        if slow_calls := sum(self.slow_calls.values()):
            return f"On the fast path, apart from {slow_calls} slow call(s)."
        return "On the fast path."


def _summary(value: object) -> str:
    if isinstance(value, list):
        return f"{len(value)} layers"
    if isinstance(value, float):
        return f"{value:.0%}"
    if not isinstance(value, dict):
        return str(value)
    holds_reasons = any(isinstance(item, str) for item in value.values())
    counts = Counter(value.values()) if holds_reasons else value
    return "; ".join(f"{key} ({count})" for key, count in counts.items()) or "none"


def fallback_reason(target: patches.Target) -> str | None:
    """Say why a model, or a pipeline's denoiser, would not take the fast path now."""
    reasons = (_fallback_reason(target, main) for main in patches.main_models(target).values())
    return next(filter(None, reasons), None)


def _fallback_reason(target: patches.Target, main: nn.Module) -> str | None:
    runtimes = runtimes_of(main).values()
    is_dual_encoder = runtimes and not hasattr(main, "generate")
    if Runtime.is_attached(main) or is_dual_encoder:
        return next(filter(None, (runtime.fallback_reason() for runtime in runtimes)), None)
    if main is not target and supported.family_of(target) is None:
        return supported.left_to_stock(target)
    if not any(IS_OPTIMIZED.get(module) for _, module in patches.named_modules(target)):
        return "it has not been through optimize"
    part = f"{type(main).__name__}" if main is target else f"its denoiser, {type(main).__name__},"
    return f"{part} is not a supported family, so it runs as in stock, apart from any patched layers"


def describe(target: patches.Target) -> Report:
    main = patches.main_model(target)
    device = device_of(main)
    eager = backends.of(device).graphs.describe_mode("off")
    report = Report(str(device), str(next(main.parameters()).dtype).removeprefix("torch."), eager)
    for name, module in patches.named_modules(target):
        _add_patch(report, name, module)
        _add_sharding(report, name, module)
        if fp8 := quantization.of(module):
            report.fp8 = "measuring" if fp8.config.measuring else "quantized"
            report.quantized = list(fp8.layers)
            report.not_quantized = dict(fp8.left)
        if checkpoint := checkpoints.of(module):
            _add_checkpoint(report, name, checkpoint)
    for runtime in runtimes_of(target).values():
        _add_counts(report, runtime)
    report.obstacle = fallback_reason(target)
    if report.obstacle:
        report.mode = eager
    return report


def _add_patch(report: Report, name: str, module: nn.Module) -> None:
    rule, class_name = models.RULES.find(module), type(module).__name__
    if rule is None:
        if class_name.endswith("Attention"):
            report.left[name] = f"{class_name} is not a supported layer"
    elif reason := rule.fallback_reason(module):
        report.left[name] = reason
    elif patches.is_patched(module):
        report.patched[class_name] = report.patched.get(class_name, 0) + 1
    else:
        report.left[name] = "its forward is wrapped" if patches.is_wrapped(module) else "not patched"


def _add_checkpoint(report: Report, name: str, checkpoint: checkpoints.Checkpoint) -> None:
    prefix, summary = (f"{name}.", f"{name}: {checkpoint}") if name else ("", str(checkpoint))
    report.checkpoint = f"{report.checkpoint}; {summary}" if report.checkpoint else summary
    report.unpacking_bytes += checkpoint.extra_bytes
    report.quantized += [prefix + layer for layer in checkpoint.in_fp8]
    report.not_quantized |= {prefix + layer: f"it is unpacked: {why}" for layer, why in checkpoint.unpacked.items()}
    if checkpoint.in_fp8 and report.fp8 == "off":
        report.fp8 = "quantized"


def _add_sharding(report: Report, name: str, module: nn.Module) -> None:
    sharding = SHARDING.get(module)
    if sharding is None:
        return
    if sharding.kept_whole:
        report.left[name] = sharding.kept_whole
    else:
        report.ranks = world.size()
        report.sharded.append(name)


def _add_counts(report: Report, runtime: Runtime) -> None:
    graphs = runtime.graphs
    report.mode = runtime.backend.graphs.describe_mode(graphs.mode)
    report.graphs_built += graphs.built
    report.graphs_live += len(graphs.live_shapes)
    report.replays += graphs.replays
    report.evictions += graphs.evictions
    report.fast_calls += runtime.fast_calls
    report.slow_calls = dict(Counter(report.slow_calls) + runtime.slow_calls)
    if isinstance(runtime, NetworkRuntime):
        report.skipped_steps += runtime.skipped_steps
        if not runtime.backend.device.is_accelerator:
            report.native_kernels = _native_convolutions(runtime)
    if isinstance(runtime, GenerationRuntime):
        vars(report).update(vars(runtime.counts))
        if report.draft_tokens:
            report.draft_acceptance_rate = report.accepted_draft_tokens / report.draft_tokens
        if not runtime.backend.device.is_accelerator:
            report.native_kernels = _native_kernels(runtime)
            report.narrow_weight_bytes = runtime.fuser.copy_bytes if runtime.fuser else 0
        if engine := runtime.built_engine:
            report.prefix_bytes = engine.prefix_bytes
            report.kv_cache_bytes = engine.pool_bytes


def _native_kernels(runtime: GenerationRuntime) -> str:
    if runtime.fuser:
        return "on"
    reason = runtime.backend.kernels.why_not_native() or "of the options for graphs or attention"
    return f"off, because {reason}"


def _native_convolutions(runtime: NetworkRuntime) -> str:
    if runtime.graphs.mode == "compile":
        return "off, because of the options for graphs"
    reason = runtime.backend.kernels.why_not_native()
    return f"off, because {reason}" if reason else "on"
