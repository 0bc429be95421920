"""Moving and casting a model."""

import functools

import torch
from torch import Tensor, nn


def move(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """One tensor at a time, so that the host never holds a second copy of the model.

    It casts as `from_pretrained` would: computed buffers, such as rotary frequencies, keep their precision.
    """
    fragile = set(getattr(model, "_keep_in_fp32_modules", None) or ()) if dtype == torch.float16 else set()
    tied = _ties(model)
    for path, module in model.named_modules():
        wanted = torch.float32 if fragile & set(path.split(".")) else dtype
        computed = [module._buffers[name] for name in module._non_persistent_buffers_set & module._buffers.keys()]
        module._apply(functools.partial(_placed, device, wanted, computed), recurse=False)
    for (owner, name), (first_owner, first_name) in tied:  # a move to another kind of device can cut them
        setattr(owner, name, getattr(first_owner, first_name))


def _placed(device: torch.device, dtype: torch.dtype, computed: list[Tensor | None], tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() and not any(tensor is other for other in computed):
        tensor = tensor.to(dtype)
    return tensor.to(device)


def _ties(model: nn.Module) -> list[tuple[tuple[nn.Module, str], tuple[nn.Module, str]]]:
    first: dict[int, tuple[nn.Module, str]] = {}
    places = [
        (id(p), (module, name)) for module in model.modules() for name, p in module.named_parameters(recurse=False)
    ]
    return [(place, first[key]) for key, place in places if first.setdefault(key, place) is not place]
