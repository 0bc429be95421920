"""The public calls."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from . import backends, models, patches, quantization, self_check
from .diffusion import autoencoder, network, pipeline, supported
from .embedding import towers
from .errors import OptimumExtError, warn
from .generation import generate, many
from .generation.shared_engine import GenerationRuntime, add_cache_writers, runtime_of
from .locks import releases_locks, releasing_locks
from .options import MAX_GRAPHS, PatchOptions, RunOptions, check_positive
from .parallel import context_parallel, process_groups, shard, world
from .patches import Target, dense, record, weight_formats
from .patches.moving import move
from .patches.sharding import is_sharded
from .quantization import checkpoints
from .reporting import Report, describe, fallback_reason
from .runtime import base as runtimes
from .runtime.saved_graphs import save_and_load
from .runtime.stock_calls import forward_from_host, takes_timesteps

T = TypeVar("T")
_TESTED_RELEASES = "docs/versions.md lists the releases that work."


def patch(
    target: T = None,  # type: ignore[assignment]
    *,
    use_flash_attention: bool = True,
    flash_attention_recompute: bool | None = None,
    flash_attention_fast_softmax: bool = False,
) -> T:
    """Replace attention in a model or pipeline and return it, or with no target in every model built from now on.

    The kernel follows the tensors' device at call time. Calling it again changes the options and nothing else.
    """
    options = PatchOptions(use_flash_attention, flash_attention_recompute, flash_attention_fast_softmax)
    if target is None:
        self_check.run(None, layers_only=True)
        for name, reason in models.UNRECOGNISED.items():
            if name in models.RULES.by_class:
                warn(f"{name} is left as in stock, because {reason}.")
        patches.patch_from_now_on(options, models.RULES)
    else:
        if isinstance(target, nn.Module) or hasattr(target, "components"):
            quantization.check_attention(target, options)
            self_check.run(target, layers_only=True)
            _warn_of_unrecognised(target, layers_only=True)
        patches.patch(target, options, models.RULES)
    return target


@releases_locks
def unpatch(target: T = None) -> T:  # type: ignore[assignment]
    """Undo `patch`, and `optimize` apart from device, dtype and context parallelism.

    With no target, undo the global `patch()`.
    """
    if target is None:
        patches.stop_patching()
    else:
        _check_reversible(target, "unpatch")
        checkpoints.check_unpatch(target)
        for _, module in patches.named_modules(target):
            runtimes.close(module)
        patches.unpatch(target)
    return target


@releases_locks
def optimize(
    target: T,
    *,
    device: str | torch.device = "auto",
    dtype: torch.dtype | None = None,
    graphs: str = "auto",
    tensor_parallel: bool = False,
    quant_config: str | os.PathLike[str] | Literal[False] | None = None,
    bucket_size: int | None = None,
    max_graphs: int = MAX_GRAPHS,
    prefix_cache: bool | int = True,
    kv_cache_bytes: int | None = None,
    distributed_cfg: bool = False,
    context_parallel_size: int = 1,
    flat_attention: bool = True,
    narrow_weights: bool = True,
    **patch_options: Any,
) -> T:
    """Prepare a model or pipeline for inference, in place: patch, shard, move, quantize, then graphs.

    `quant_config` is the path of an FP8 config. None takes it from QUANT_CONFIG, and False means no FP8.
    """
    if unknown := patch_options.keys() - {field.name for field in dataclasses.fields(PatchOptions)}:
        raise OptimumExtError(f"optimize has no option {', '.join(sorted(unknown))}.")
    config = quantization.config.find(quant_config)
    ranks = world.size() if tensor_parallel else 1
    options = RunOptions(
        graphs,
        bucket_size,
        max_graphs,
        prefix_cache,
        kv_cache_bytes,
        ranks,
        quantized=config is not None,
        measuring=bool(config and config.measuring),
        flat_attention=flat_attention,
        narrow_weights=narrow_weights,
    )
    device = backends.choose(device)
    backend = backends.of(device)
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise OptimumExtError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, not {dtype!r}.")
    mode = backend.graphs.resolve_mode(graphs)
    if mode == "off":
        options = dataclasses.replace(options, graphs="off")
    unwrapped = _unwrapped(target)
    ranks_an_image = _ranks_an_image(unwrapped, tensor_parallel, distributed_cfg, context_parallel_size)
    if ranks > 1 or context_parallel_size > 1:
        backend.graphs.check_collectives(mode)
    components = patches.components(unwrapped).values()
    _check_reversible(unwrapped, "optimize")
    is_pipeline = not isinstance(unwrapped, nn.Module)
    family = supported.family_of(unwrapped) if is_pipeline else None
    replaces_layers = ranks > 1 or context_parallel_size > 1 or config is not None
    if any(type(module).__module__.startswith("optimum.habana") for _, module in patches.named_modules(unwrapped)):
        raise OptimumExtError("This model is optimum-habana's. Drop adapt_transformers_to_gaudi(), or only call patch.")
    if is_pipeline and not family and not replaces_layers:
        _only_move(unwrapped, device, dtype)
        return target
    dtype = dtype or backend.tuning.default_dtype
    self_check.run(unwrapped)
    if replaces_layers:
        _check_layers_recognised(unwrapped)
    checkpoints.check(unwrapped, config is not None, ranks)
    with backend.graphs.lock:
        asked_dtype, dtype = dtype, checkpoints.fixed_dtype(unwrapped) or dtype
        for model in components:
            checkpoints.convert(model, dtype, device)
        if ranks > 1:
            shard.check(unwrapped)
        fp8 = config and quantization.Quantization(unwrapped, config, device, dtype, ranks, compiled=mode == "compile")

        earlier_options = patches.options_of(patches.main_model(unwrapped))
        patches.patch(unwrapped, dataclasses.replace(earlier_options, **patch_options), models.RULES)
        if ranks > 1:
            shard.apply(unwrapped, device, dtype)
        for name, model in patches.components(unwrapped).items():
            add_cache_writers(model)
            checkpoints.fit(model, device)
            move(model.eval(), device, torch.float32 if family and name in family.fp32_parts else dtype)
        if fp8:
            world.join(device)
            fp8.apply()
        shard.gather_logits(unwrapped)
        if ranks_an_image > 1:
            world.join(device)
            world.share_random_state(ranks_an_image)
        denoisers = patches.main_models(unwrapped).values()
        denoiser_options = dataclasses.replace(
            options, context_ranks=context_parallel_size, distributed_cfg=distributed_cfg
        )
        for model in components:
            if backend.kernels.has_own_linear:
                dense.apply(model, widen=backend.kernels.compute_dtype(dtype) != dtype)
            if context_parallel_size > 1 and model in denoisers:
                context_parallel.split(model, context_parallel_size, device)
            _install_runtimes(model, denoiser_options if model in denoisers else options, is_pipeline)
        if family:
            pipeline.install(unwrapped)
        backend.graphs.mark_step()
    if is_pipeline and not family:
        warn(f"{type(unwrapped).__name__} is not a supported pipeline, so only its networks are optimized.")
    _warn_of_unrecognised(unwrapped)
    _warn_of_foreign_formats(unwrapped, dtype, asked_dtype)
    if not any(map(runtimes.is_left_to_stock, denoisers)) and (reason := fallback_reason(unwrapped)):
        warn(f"{type(unwrapped).__name__} will not take the fast path: {reason}.")
    return target


def generate_many(
    model: nn.Module,
    requests: Iterable[Mapping[str, object] | None],
    *,
    batch_size: int = 8,
    **generate_options: object,
) -> Iterator[tuple[int, torch.Tensor]]:
    """Answer single-row processor outputs in a batch that is kept full. Yields (index, new token ids) as each ends.

    A request may carry settings of its own. Requests are read only when a row is free, and None means "nothing yet".
    """
    return releasing_locks(many.generate_many(_unwrapped(model), requests, batch_size, generate_options))


@releases_locks
def warm_up(model: nn.Module, *, max_tokens: int, max_batch_size: int, num_draft_tokens: int | None = None) -> None:
    """Build every graph that `generate` can need for sequences and batches up to these sizes.

    `max_tokens` counts a prompt with its image tokens, and the answer. `num_draft_tokens` is the calls'
    `prompt_lookup_num_tokens` or `num_assistant_tokens`. Every rank of a sharded model must call it.
    """
    check_positive("max_tokens", max_tokens)
    check_positive("max_batch_size", max_batch_size)
    if num_draft_tokens is not None:
        check_positive("num_draft_tokens", num_draft_tokens)
    runtime_of(_unwrapped(model), "warm_up").warm_up_for(max_tokens, max_batch_size, num_draft_tokens or 0)


@releases_locks
def finish_measurement(target: Target) -> list[Path]:
    """Write the FP8 measurements, read them back, and return their paths. Every rank must call it."""
    fp8 = quantization.of(patches.main_model(_unwrapped(target)))
    if fp8 is None or not fp8.config.measuring:
        raise OptimumExtError('This model is not measuring. Optimize it with a quant_config whose "mode" is "MEASURE".')
    with fp8.backend.graphs.lock:
        return fp8.finish()


@releases_locks
def save_graphs(target: Target, path: str | os.PathLike[str]) -> None:
    """Write the graphs that `target` has built or loaded to a folder. Every rank of a sharded model must call it."""
    save_and_load.save(_unwrapped(target), Path(path))


@releases_locks
def load_graphs(target: Target, path: str | os.PathLike[str]) -> None:
    """Take the graphs that `save_graphs` wrote. The folder holds executable code, so it must be one that you trust."""
    save_and_load.load(_unwrapped(target), Path(path))


def report(target: Target) -> Report:
    """Describe the device and mode, what was patched, what was left and why, and the graph cache's counts."""
    return describe(_unwrapped(target))


def _unwrapped(target: T) -> T:
    """Return the model inside a PEFT wrapper, which is the one whose `generate` runs."""
    return target.get_base_model() if hasattr(target, "get_base_model") else target


def _only_move(pipe: Target, device: torch.device, dtype: torch.dtype | None) -> None:
    """Do what an unsupported pipeline's `to` would, and warn that that is all.

    Only a model that stock could not run on the device is patched.
    """
    lacks_wide_types = not backends.of(device).device.has_float64_and_complex
    with backends.lock(device):
        for model in patches.components(pipe).values():
            rules = filter(None, map(models.RULES.find, model.modules()))
            if lacks_wide_types and any(rule.avoids_wide_types for rule in rules):
                patch(model)
            if dtype or weight_formats.foreign_format(model):  # `move` casts no such format
                move(model, device, dtype or torch.float32)
            else:
                model.to(device)
    warn(f"{type(pipe).__name__} will not take the fast path: {supported.left_to_stock(pipe)}.")


def _check_reversible(target: Target, action: str) -> None:
    """Refuse a model whose layers sharding or quantizing has replaced for good."""
    for _, module in patches.named_modules(target):
        if is_sharded(module):
            raise OptimumExtError(f"Cannot {action} a model that is sharded. Load it again instead.")
        if quantization.of(module):
            raise OptimumExtError(f"Cannot {action} a model that is set up for FP8. Load it again instead.")


def _warn_of_unrecognised(target: Target, layers_only: bool = False) -> None:
    """Warn once of each class that failed the self-check, naming the models that hold it."""
    holders: dict[str, list[str]] = {}
    for model in patches.components(target).values():
        if reason := models.unrecognised_reason(model, layers_only):
            holders.setdefault(reason, []).append(type(model).__name__)
    for reason, names in holders.items():
        warn(f"{' and '.join(names)} will take the stock path, because {reason}. {_TESTED_RELEASES}")


def _warn_of_foreign_formats(target: Target, dtype: torch.dtype, asked_dtype: torch.dtype) -> None:
    """Warn once of each model whose quantized weights only their own library can run."""
    kept = f" It stays in {dtype}, since such weights cannot be cast to {asked_dtype}." if dtype != asked_dtype else ""
    for model in patches.components(target).values():
        if reason := weight_formats.fallback_reason(model):
            warn(f"{type(model).__name__} will take the stock path, because {reason}.{kept}")


def _check_layers_recognised(target: Target) -> None:
    """Refuse a model whose layers must keep stock's `forward`, which knows neither shards nor FP8 attention."""
    for model in patches.components(target).values():
        if reason := models.unrecognised_reason(model, layers_only=True):
            raise OptimumExtError(f"Cannot use FP8 or split the model over ranks, because {reason}. {_TESTED_RELEASES}")


def _ranks_an_image(target: Target, tensor_parallel: bool, distributed_cfg: bool, context_parallel_size: int) -> int:
    """Return how many ranks make one image, other than by sharding, and refuse options that do not go together."""
    check_positive("context_parallel_size", context_parallel_size)
    ranks_an_image = process_groups.size(distributed_cfg, context_parallel_size)
    if ranks_an_image > 1 and tensor_parallel:
        raise OptimumExtError("tensor_parallel takes all ranks, so not with distributed_cfg or context_parallel_size.")
    if distributed_cfg and supported.family_of(target) is None:
        raise OptimumExtError(
            f"distributed_cfg needs a stock pipeline of a supported family, not {type(target).__name__}."
        )
    for model in patches.main_models(target).values() if context_parallel_size > 1 else ():
        context_parallel.check(model, context_parallel_size)
    return ranks_an_image


def _install_runtimes(model: nn.Module, options: RunOptions, in_pipeline: bool) -> None:
    runtimes.IS_OPTIMIZED.set(model, True)
    if in_pipeline and models.is_text_encoder(model) and not GenerationRuntime.is_attached(model):
        network.install(model, options)
        return
    if hasattr(model, "lm_head") and hasattr(model, "generate"):
        generate.install(model, options)
        return
    for tower in towers.find(model):
        towers.install(tower, options)
    if getattr(getattr(model, "config", None), "force_upcast", False) and model.dtype == torch.float16:
        options = dataclasses.replace(options, graphs="off")  # the pipeline casts such a VAE to and fro at every call
    if autoencoder.is_supported(model):
        autoencoder.install(model, options)
        return
    parts = network.networks(model)
    for part in parts:
        network.install(part, options)
    if not parts and takes_timesteps(model):  # an unknown network gets them from the host too
        record.override(model, "forward", forward_from_host)
