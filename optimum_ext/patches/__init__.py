"""Patching and unpatching layers, one model at a time or as they are built."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn
from torch.utils.hooks import RemovableHandle

from ..errors import OptimumExtError
from ..layers.attention import FP32_SCORES, PATCH_OPTIONS, attention_modules
from ..options import PatchOptions
from . import hub_kernels, record
from .provenance import foreign_wrapper, origin
from .rule import Rule
from .targets import Target, components, main_model, main_models, named_modules

__all__ = ["Rules", "Target", "components", "main_model", "main_models", "named_modules", "origin"]

_global_hook: RemovableHandle | None = None
_patched_globally: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


@dataclass(frozen=True)
class Rules:
    by_class: Mapping[str, Rule]
    supported: str  # the families, for messages

    def find(self, module: nn.Module) -> Rule | None:
        return self.by_class.get(origin(module))


def is_patched(layer: nn.Module) -> bool:
    return PATCH_OPTIONS.get(layer) is not None


def is_wrapped(module: nn.Module) -> bool:
    """Whether patching would cut somebody's wrapper out. accelerate's call `_old_forward`, which we can replace."""
    return "_old_forward" not in vars(module) and foreign_wrapper(module) == "forward"


def patch_layer(module: nn.Module, rule: Rule, options: PatchOptions) -> None:
    if not is_patched(module):
        if is_wrapped(module):
            return
        record.override(module, "forward", rule.forward)
    PATCH_OPTIONS.set(module, options)
    if rule.fp32_scores:
        FP32_SCORES.set(module, True)
    if rule.attention:
        for name, child in attention_modules(options.use_flash_attention and rule.fusable(module)).items():
            if name not in record.replaced(module):
                record.add_child(module, name, child)


def patch(target: Target, options: PatchOptions, rules: Rules) -> None:
    if not isinstance(target, nn.Module) and not hasattr(target, "components"):
        raise OptimumExtError(f"{type(target).__name__} is not a model or a pipeline. Supported: {rules.supported}.")
    layers = [(module, rule) for _, module in named_modules(target) if (rule := rules.find(module))]
    if not any(rule.attention or rule.suffices for _, rule in layers):
        raise OptimumExtError(f"{type(target).__name__} has nothing to patch. Supported: {rules.supported}.")
    for _, module in named_modules(target):
        if hub_kernels.uses(module):
            hub_kernels.switch_off(module)
            _patched_globally.discard(module)
    for module, rule in layers:
        patch_layer(module, rule, options)
        _patched_globally.discard(module)


def unpatch(target: Target) -> None:
    for _, module in named_modules(target):
        record.undo(module)
    for owner in (target, getattr(target, "scheduler", target)):
        record.undo(owner)


def patch_from_now_on(options: PatchOptions, rules: Rules) -> None:
    """Patch each supported layer as it is attached to its parent. No library class is changed."""
    global _global_hook

    def on_attach(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is None:
            return
        if not record.replaced(child) and (rule := rules.find(child)):
            patch_layer(child, rule, options)
            _patched_globally.add(child)
        elif hub_kernels.uses(parent) and any(module in _patched_globally for module in child.modules()):
            hub_kernels.switch_off(parent)
            _patched_globally.add(parent)

    if _global_hook is not None:
        _global_hook.remove()
    _global_hook = nn.modules.module.register_module_module_registration_hook(on_attach)
    for module in list(_patched_globally):
        if rule := rules.find(module):
            patch_layer(module, rule, options)


def stop_patching() -> None:
    """Undo `patch_from_now_on`, for the layers that it patched too, unless they were patched by name since."""
    global _global_hook
    if _global_hook is not None:
        _global_hook.remove()
    _global_hook = None
    for module in list(_patched_globally):
        record.undo(module)
    _patched_globally.clear()


def options_of(model: nn.Module) -> PatchOptions:
    """Return the options that a model was patched with, or the defaults."""
    return next(filter(None, map(PATCH_OPTIONS.get, model.modules())), PatchOptions())
