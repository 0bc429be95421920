"""Moving and casting a model."""

import functools
from typing import Any

import torch
from torch import Tensor, nn


def move(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """One tensor at a time, so that the host never holds a second copy of the model.

    It casts as `from_pretrained` would: computed buffers, such as rotary frequencies, keep their precision.
    """
    keeps_some_wide = dtype == torch.float16 or (dtype == torch.bfloat16 and _is_diffusers(model))
    fragile = set(getattr(model, "_keep_in_fp32_modules", None) or ()) if keeps_some_wide else set()
    tied = _ties(model)
    for path, module in model.named_modules():
        wanted = torch.float32 if fragile & set(path.split(".")) else dtype
        own = [(weight, torch.float32) for name, weight in module._parameters.items() if name in fragile]
        computed = [
            (module._buffers[name], None) for name in module._non_persistent_buffers_set & module._buffers.keys()
        ]
        module._apply(functools.partial(_placed, device, wanted, [*own, *computed]), recurse=False)
    for (owner, name), (first_owner, first_name) in tied:  # a move to another kind of device can cut them
        setattr(owner, name, getattr(first_owner, first_name))


def _is_diffusers(model: nn.Module) -> bool:
    return any(kind.__module__.startswith("diffusers.") for kind in type(model).__mro__)


def _placed(device: torch.device, dtype: torch.dtype, exceptions: list[tuple[Any, Any]], tensor: Tensor) -> Tensor:
    """`exceptions` pairs a tensor with another dtype, or with None to leave it as it is."""
    wanted = next((own for other, own in exceptions if other is tensor), dtype)
    return (tensor.to(wanted) if wanted and tensor.is_floating_point() else tensor).to(device)


def _ties(model: nn.Module) -> list[tuple[tuple[nn.Module, str], tuple[nn.Module, str]]]:
    first: dict[int, tuple[nn.Module, str]] = {}
    places = [
        (id(p), (module, name)) for module in model.modules() for name, p in module.named_parameters(recurse=False)
    ]
    return [(place, first[key]) for key, place in places if first.setdefault(key, place) is not place]
