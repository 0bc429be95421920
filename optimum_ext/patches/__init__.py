"""Patching and unpatching layers, one model at a time or as they are built."""

import weakref
from typing import Any

from torch import nn

from ..compat import Module
from ..errors import OptimumExtError
from ..layers.attention import kernels
from ..models import clip, flux, llama, unet
from ..options import PatchOptions
from . import hub_kernels, record
from .rule import Rule, Shard

FAMILIES = (
    "CLIP, SigLIP, LLaVA, LLaVA-NeXT, LLaVA-OneVision, SmolVLM, Idefics3, Llama, Mistral, Qwen2, Stable Diffusion, "
    "SDXL, Sana and Flux"
)
_RULES = {**clip.RULES, **llama.RULES, **unet.RULES, **flux.RULES}
SHARDS: dict[str, tuple[Shard, ...]] = {**clip.SHARDS, **llama.SHARDS, **unet.SHARDS}
_LIBRARIES = ("transformers.", "diffusers.", "optimum.habana.")

_hook: Any = None
_built_since: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def origin(module: nn.Module) -> str | None:
    """The library class whose `forward` a module runs. A subclass with its own `forward` has none."""
    forward = type(module).forward
    if not getattr(forward, "__module__", "").startswith(_LIBRARIES):
        return None
    return forward.__qualname__.partition(".")[0]


def rule_for(module: nn.Module) -> Rule | None:
    return _RULES.get(origin(module) or "")


def components(target: Any) -> dict[str, Module]:
    """A model under the name "", or the models of a pipeline under theirs."""
    if isinstance(target, nn.Module):
        return {"": target}
    parts = getattr(target, "components", None)
    if not isinstance(parts, dict):
        raise OptimumExtError(f"{type(target).__name__} is not a model or a diffusers pipeline. Supported: {FAMILIES}.")
    return {name: part for name, part in parts.items() if isinstance(part, nn.Module)}


def main_model(target: Any) -> Module:
    """A pipeline's denoiser, or the model itself."""
    parts = components(target)
    return parts.get("unet") or parts.get("transformer") or next(iter(parts.values()))


def named_modules(target: Any) -> list[tuple[str, Module]]:
    return [pair for name, part in components(target).items() for pair in part.named_modules(prefix=name)]


def patch_layer(module: Module, rule: Rule, options: PatchOptions) -> None:
    state = record.record_of(module)
    if state.options is None:
        record.override(module, "forward", rule.forward)
    state.options = options
    if rule.attention:
        for name, child in kernels(options).items():
            if name not in state.replaced:
                record.add_child(module, name, child)


def patch(target: Any, options: PatchOptions) -> None:
    layers = [(module, rule) for _, module in named_modules(target) if (rule := rule_for(module))]
    if not any(rule.attention for _, rule in layers):
        raise OptimumExtError(f"{type(target).__name__} has nothing to patch. Supported: {FAMILIES}.")
    for _, module in named_modules(target):
        state = record.find(module)
        if state and state.quantization and options.use_flash_attention != options_of(module).use_flash_attention:
            raise OptimumExtError("use_flash_attention cannot change once FP8 is set up. Pass it to optimize.")
    for _, module in named_modules(target):
        if hub_kernels.uses(module):
            hub_kernels.switch_off(module)
            _built_since.discard(module)
    for module, rule in layers:
        patch_layer(module, rule, options)
        _built_since.discard(module)


def check_not_final(target: Any, action: str) -> None:
    """Sharding and quantizing replace layers for good."""
    for _, module in named_modules(target):
        state = record.find(module)
        if state and (state.sharded or state.quantization):
            kind = "sharded" if state.sharded else "set up for FP8"
            raise OptimumExtError(f"Cannot {action} a model that is {kind}. Load it again instead.")


def unpatch(target: Any) -> None:
    check_not_final(target, "unpatch")
    for _, module in named_modules(target):
        record.undo(module)
    for owner in (target, getattr(target, "scheduler", target)):
        record.undo(owner)


def patch_from_now_on(options: PatchOptions) -> None:
    """Patch each supported layer as it is attached to its parent. No library class is changed."""
    global _hook

    def attached(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is not None and record.find(child) is None and (rule := rule_for(child)):
            patch_layer(child, rule, options)
            _built_since.add(child)
        elif child is not None and hub_kernels.uses(parent) and any(part in _built_since for part in child.modules()):
            hub_kernels.switch_off(parent)
            _built_since.add(parent)

    if _hook is not None:
        _hook.remove()
    _hook = nn.modules.module.register_module_module_registration_hook(attached)
    for module in list(_built_since):
        if rule := rule_for(module):
            patch_layer(module, rule, options)


def stop_patching() -> None:
    """Undo `patch_from_now_on`, for the layers that it patched too, unless they were patched by name since."""
    global _hook
    if _hook is not None:
        _hook.remove()
    _hook = None
    for module in list(_built_since):
        record.undo(module)
    _built_since.clear()


def options_of(model: Module) -> PatchOptions:
    records = (record.find(module) for module in model.modules())
    return next((state.options for state in records if state and state.options), PatchOptions())
