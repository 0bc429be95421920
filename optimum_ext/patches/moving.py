"""Moving and casting a model."""

import torch
from torch import nn


def move(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Cast as `from_pretrained` would: computed buffers, such as rotary frequencies, keep their precision."""
    fragile = set(getattr(model, "_keep_in_fp32_modules", None) or ()) if dtype == torch.float16 else set()
    for path, module in model.named_modules():
        wanted = torch.float32 if fragile & set(path.split(".")) else dtype
        stored = [buffer for name, buffer in module._buffers.items() if name not in module._non_persistent_buffers_set]
        for tensor in (*module._parameters.values(), *stored):
            if tensor is not None and tensor.is_floating_point() and tensor.dtype != wanted:
                tensor.data = tensor.data.to(wanted)
    tied = _ties(model)
    model.to(device)
    for (owner, name), (first_owner, first_name) in tied:  # a move to another kind of device can cut them
        setattr(owner, name, getattr(first_owner, first_name))


def _ties(model: nn.Module) -> list[tuple[tuple[nn.Module, str], tuple[nn.Module, str]]]:
    first: dict[int, tuple[nn.Module, str]] = {}
    places = [
        (id(p), (module, name)) for module in model.modules() for name, p in module.named_parameters(recurse=False)
    ]
    return [(place, first[key]) for key, place in places if first.setdefault(key, place) is not place]
