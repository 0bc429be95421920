"""Moving and casting a model."""

import functools

import torch
from torch import Tensor, nn

from ..errors import OptimumExtError, cause_of, warn
from . import weight_formats

_Parameter = tuple[nn.Module, str]  # its owner, and its name there


def move(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Move and cast one tensor at a time, so that the host never holds a second copy of the model.

    It casts as `from_pretrained` would: computed buffers, such as rotary frequencies, keep their precision. So do FP8
    weights and their scales. A model that another library has quantized is not cast at all.
    """
    if library := weight_formats.foreign_format(model):
        _move_by_library(model, device, library)
        return
    unscaled = [path for path, module in model.named_modules() if _fp8_weights(module) and not _scales(module)]
    if unscaled:
        warn(
            f"{len(unscaled)} layers, such as {unscaled[0]}, have FP8 weights with no scale. They are cast to {dtype}."
        )
    fp32_names = kept_in_fp32(model, dtype)
    ties = _tied_parameters(model)
    for path, module in model.named_modules():
        module_dtype = torch.float32 if fp32_names & set(path.split(".")) else dtype
        exceptions = {id(weight): torch.float32 for name, weight in module._parameters.items() if name in fp32_names}
        for name, buffer in module._buffers.items():
            if buffer is not None and name in module._non_persistent_buffers_set:
                exceptions[id(buffer)] = buffer.dtype
        if _fp8_weights(module) and _scales(module):
            exceptions |= {id(tensor): tensor.dtype for tensor in (*_fp8_weights(module), *_scales(module))}
        module._apply(functools.partial(_cast_and_move, device, module_dtype, exceptions), recurse=False)
    for (owner, name), (first_owner, first_name) in ties:  # a move to another kind of device can cut them
        setattr(owner, name, getattr(first_owner, first_name))


def kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> set[str]:
    """Name the modules and parameters that a model's library does not cast to `dtype`."""
    keeps_some = dtype == torch.float16 or (dtype == torch.bfloat16 and _is_diffusers(model))
    return set(getattr(model, "_keep_in_fp32_modules", None) or ()) if keeps_some else set()


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def _fp8_weights(module: nn.Module) -> list[Tensor]:
    return [tensor for _, tensor in _own_tensors(module) if tensor.is_floating_point() and tensor.element_size() == 1]


def _scales(module: nn.Module) -> list[Tensor]:
    return [tensor for name, tensor in _own_tensors(module) if "scale" in name]


def _move_by_library(model: nn.Module, device: torch.device, library: str) -> None:
    """Move a quantized model with its own `to`, which knows the state that its weights carry."""
    if all(weight.device.type == device.type for weight in model.parameters()):
        return
    try:
        model.to(device)
    except Exception as error:  # each library raises its own kind
        raise OptimumExtError(
            f"Cannot move weights that are quantized with {library} to {device}: {cause_of(error)}"
        ) from error


def _is_diffusers(model: nn.Module) -> bool:
    return any(base.__module__.startswith("diffusers.") for base in type(model).__mro__)


def _cast_and_move(
    device: torch.device, dtype: torch.dtype, exceptions: dict[int, torch.dtype], tensor: Tensor
) -> Tensor:
    """Cast to `dtype`, or to the one that `exceptions` has for the tensor's id, and then move."""
    if tensor.is_floating_point():
        tensor = tensor.to(exceptions.get(id(tensor), dtype))
    return tensor.to(device)


def _tied_parameters(model: nn.Module) -> list[tuple[_Parameter, _Parameter]]:
    """Pair each later use of a parameter with its first."""
    first_uses: dict[int, _Parameter] = {}
    ties = []
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if id(parameter) in first_uses:
                ties.append(((module, name), first_uses[id(parameter)]))
            else:
                first_uses[id(parameter)] = (module, name)
    return ties
