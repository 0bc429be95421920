"""Several linear layers that read the same input, as one matrix product."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def is_plain(*layers: nn.Module) -> bool:
    """Not adapted, sharded or quantized, and alike."""
    if not all(type(layer) is nn.Linear and type(layer.weight) is nn.Parameter for layer in layers):
        return False
    return len({tuple((weight.dtype, weight.device) for weight in layer.parameters()) for layer in layers}) == 1


def join(*layers: nn.Linear) -> Projection:
    """The layers keep their own parameters, which become views of the result. So there is no second copy."""
    biases = [layer.bias for layer in layers if layer.bias is not None]
    return Projection(_stacked([layer.weight for layer in layers]), _stacked(biases) if biases else None)


def separate(*layers: nn.Linear) -> None:
    for weight in (weight for layer in layers for weight in layer.parameters()):
        if weight.untyped_storage().nbytes() > weight.nbytes:
            weight.data = weight.data.clone()


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    first, sizes = parts[0].detach(), [len(part) for part in parts]
    if len(parts) == 1:
        return first
    if _lie_in_a_row(parts):
        return first.as_strided((sum(sizes), *first.shape[1:]), first.stride())
    with torch.inference_mode(first.is_inference()):
        whole = torch.cat([part.detach() for part in parts])
        for part, view in zip(parts, whole.split(sizes), strict=True):
            part.data = view
    return whole


def _lie_in_a_row(parts: Sequence[Tensor]) -> bool:
    storage, end = parts[0].untyped_storage().data_ptr(), parts[0].data_ptr()
    for part in parts:
        if part.untyped_storage().data_ptr() != storage or part.data_ptr() != end or not part.is_contiguous():
            return False
        end += part.nbytes
    return True
