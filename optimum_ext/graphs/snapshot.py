"""Everything about a model that a graph freezes, read again before each call so that changes are noticed."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..compat import Module
from ..patches import record

_PLAIN = frozenset([bool, int, str, type(None)])
_PRIVATE_SETTINGS = ("_active_adapter", "_disable_adapters", "_chunk_size")
_TRUSTED = (
    "optimum_ext.", "transformers.", "diffusers.models.", "torch.", "peft.", "deepspeed.", "neural_compressor.",
    "habana_frameworks.",
)  # fmt: skip
_ADAPTER = "lora_"
# Their attributes are fixed when they are built, and they make up most of a model.
_LEAVES = frozenset(
    [nn.Linear, nn.Conv2d, nn.LayerNorm, nn.GroupNorm, nn.Embedding, nn.SiLU, nn.Identity, nn.ModuleList, nn.ModuleDict]
)


@dataclass
class Snapshot:
    settings: tuple[Any, ...]  # Python values and weight shapes; the same in any process, for any checkpoint
    weights: dict[str, Tensor]
    adapters: dict[str, Tensor]  # LoRA weights, which enter graphs as inputs so that a swap needs no new graph
    weight_marks: tuple[Any, ...]
    adapter_marks: tuple[Any, ...]
    obstacle: str | None  # why no graph can stand in for this model just now


def mark(tensor: Tensor) -> tuple[int, int, int]:
    """Changes when a tensor is replaced or written. Writes through `.data` or in inference mode leave no trace."""
    return id(tensor), tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def _frozen(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is float:
        return round(value, 10)  # PEFT multiplies a scale in and divides it out again
    if kind is list or kind is tuple:
        return tuple([_frozen(item) for item in value])
    if kind is dict:
        return tuple([(key, _frozen(item)) for key, item in value.items() if type(key) in _PLAIN])
    return kind.__name__


def _foreign(code: Any) -> bool:
    home = getattr(getattr(code, "func", code), "__module__", None)
    return not (home or "").startswith(_TRUSTED)


def _obstacle(module: Module, attributes: dict[str, Any]) -> str | None:
    if "forward" in attributes and _foreign(attributes["forward"]):
        return "has had its forward replaced"
    if any(map(_foreign, [*module._forward_hooks.values(), *module._forward_pre_hooks.values()])):
        return "has a forward hook"
    processor = attributes.get("processor") or module._modules.get("processor")
    if processor is not None and _foreign(processor):
        return f"has the custom processor {type(processor).__name__}"
    if attributes.get("s1") and attributes.get("b1"):
        return "uses FreeU, which writes into views"
    return None


def take(model: Module) -> Snapshot:
    settings: list[Any] = []
    weights: dict[str, Tensor] = {}
    adapters: dict[str, Tensor] = {}
    obstacle = None
    for path, module in model.named_modules():
        attributes = vars(module)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                name = f"{path}.{name}" if path else name
                (adapters if _ADAPTER in name else weights)[name] = tensor
                settings.append((name, tuple(tensor.shape), tensor.stride(), str(tensor.dtype)))
        if path and not obstacle and (reason := _obstacle(module, attributes)):
            obstacle = f"{path} {reason}"
        if type(module) in _LEAVES:
            continue
        settings.append((path, type(module).__name__))
        # A model's own attributes name its checkpoint. What it computes is in its layers, and in `architecture`.
        if not hasattr(type(module), "from_pretrained"):
            settings.append(tuple([_frozen(v) for k, v in attributes.items() if k[0] != "_" or k in _PRIVATE_SETTINGS]))
        if patched := attributes.get(record.ATTRIBUTE):
            settings.append(patched.options)
    marks = [tuple(map(mark, group.values())) for group in (weights, adapters)]
    return Snapshot(tuple(settings), weights, adapters, marks[0], marks[1], obstacle)


@contextlib.contextmanager
def swapped(model: Module, weights: dict[str, Tensor]) -> Iterator[None]:
    """Let `model` compute with other tensors in place of the named weights."""
    earlier = []
    try:
        for path, tensor in weights.items():
            parent, _, name = path.rpartition(".")
            owner = model.get_submodule(parent)
            table = owner._parameters if name in owner._parameters else owner._buffers
            earlier.append((table, name, table[name]))
            table[name] = tensor
        yield
    finally:
        for table, name, tensor in earlier:
            table[name] = tensor
