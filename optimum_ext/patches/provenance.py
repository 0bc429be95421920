"""Whose code a module runs. The fast path takes the code that is listed here, and nothing else."""

import functools
import inspect
from collections.abc import Iterable, Mapping

from torch import nn

from .. import compat
from ..attached import Attached
from . import record

_MODEL_LIBRARIES = ("transformers.", "diffusers.", "optimum.habana.")
_KNOWN_CODE = (
    "optimum_ext.",
    "transformers.",
    "diffusers.models.",
    "diffusers.utils.",
    "torch.",
    "kernels.",
    "peft.",
    "deepspeed.",
    "neural_compressor.",
    "habana_frameworks.",
)
# These hooks are ours, or only name or collect. Any other may change a result or look at one.
_KNOWN_HOOKS = ("optimum_ext.", "transformers.utils.output_capturing", "habana_frameworks.")
STEP_CACHES = Attached[tuple[str, ...]]("step_caches")  # on a block: those whose hooks its runtime stands in for
_ENTRY_POINTS = ("forward", "generate", "prepare_inputs_for_generation", "get_image_features")


def defining_module(code: object) -> str:
    """Name the module that defines a callable. `functools.wraps` copies `__module__`, so that is asked last."""
    while isinstance(code, functools.partial):
        code = code.func
    return getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", None) or ""


def is_ours(code: object) -> bool:
    return defining_module(code).startswith("optimum_ext.")


def is_foreign(code: object) -> bool:
    """Whether code is from outside the known libraries, even if one of their decorators wraps it."""
    wrapped = getattr(code, "__wrapped__", None) or compat.transformers.hidden_method(code)
    return not defining_module(code).startswith(_KNOWN_CODE) or (wrapped is not None and is_foreign(wrapped))


def origin(module: nn.Module) -> str:
    """Name the library class whose `forward` a module runs. A subclass that overrides it gets ""."""
    forward = inspect.getattr_static(type(module), "forward")
    forward = compat.transformers.hidden_method(forward) or forward
    if not (getattr(forward, "__module__", None) or "").startswith(_MODEL_LIBRARIES):
        return ""
    return forward.__qualname__.partition(".")[0]


def entry_points(cls: type) -> list[object]:
    return [getattr(cls, name, None) for name in _ENTRY_POINTS]


def foreign_method(cls: type) -> str | None:
    """Name a method that a subclass overrides, or that was assigned to a library's class."""
    if issubclass(cls, compat.torch.OPAQUE_MODULES):
        return "forward"
    for name, method in zip(_ENTRY_POINTS, entry_points(cls), strict=True):
        if method is not None and is_foreign(method):
            return name
    return overridden_method(cls)


def overridden_method(cls: type) -> str | None:
    """Name a method of a library's class that this subclass of it overrides."""
    known = [base for base in cls.__mro__ if base.__module__.startswith((*_KNOWN_CODE, *_MODEL_LIBRARIES))] or [object]
    for base in cls.__mro__[: cls.__mro__.index(known[0])]:
        for name, value in vars(base).items():
            if inspect.isfunction(value) and name not in ("__init__", "_init_weights") and hasattr(known[0], name):
                return name
    return None


def _inside_hooks(module: nn.Module, method: object) -> object:
    slot = compat.diffusers.innermost_forward(module) if compat.diffusers.is_hook_wrapper(method) else None
    return slot[0][slot[1]] if slot else method


def foreign_wrapper(module: nn.Module, outermost: tuple[str, ...] = ()) -> str | None:
    """Name a method that was replaced on the instance, before or after this package replaced it too.

    A later wrapper of a method among `outermost` does not count: it has run by the time that ours is called.
    """
    attributes = [(name, _inside_hooks(module, value)) for name, value in vars(module).items() if name not in outermost]
    for name, value in (*attributes, *record.replaced(module).items()):
        if callable(value) and inspect.isfunction(getattr(type(module), name, None)) and is_foreign(value):
            return name
    return None


def has_foreign_hook(tables: Iterable[Mapping[int, object]]) -> bool:
    return any(not defining_module(hook).startswith(_KNOWN_HOOKS) for table in tables for hook in table.values())


def foreign_code(module: nn.Module, outermost: tuple[str, ...] = ()) -> str | None:
    """Say what code from outside the known libraries runs when this module is called."""
    if name := foreign_method(type(module)):
        return f"has a {name} of its own, in {type(module).__name__}"
    if name := foreign_wrapper(module, outermost):
        return f"has had its {name} replaced"
    if has_foreign_hook([module._forward_hooks, module._forward_pre_hooks]):
        return "has a forward hook"
    if name := foreign_diffusers_hook(module):
        return f"has diffusers' hook {name}"
    return None


def foreign_diffusers_hook(module: nn.Module) -> str | None:
    return compat.diffusers.stateful_hook(module, STEP_CACHES.get(module) or ())
