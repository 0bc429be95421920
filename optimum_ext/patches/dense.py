"""Linear and convolution layers, on devices where torch's default kernel is not the fastest."""

from torch import Tensor, nn

from .. import backends
from ..compat import Module
from .record import override


def linear(self: Module, input: Tensor) -> Tensor:
    return backends.of(input.device).linear(input, self.weight, self.bias)


def convolution(self: Module, input: Tensor) -> Tensor:
    wide = backends.of(input.device).compute_dtype(input.dtype)
    if wide == input.dtype:
        return self._conv_forward(input, self.weight, self.bias)
    bias = None if self.bias is None else self.bias.to(wide)
    return self._conv_forward(input.to(wide), self.weight.to(wide), bias).to(input.dtype)


def apply(model: Module) -> None:
    for module in model.modules():
        forward = {nn.Linear: linear, nn.Conv2d: convolution}.get(type(module))
        if forward and "forward" not in vars(module) and type(module.weight) is nn.Parameter:
            override(module, "forward", forward)
