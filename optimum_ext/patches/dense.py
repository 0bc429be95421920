"""Linear and convolution layers, on devices where torch's default kernel is not the fastest."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import backends
from ..backends.fused import FEW_TOKENS
from ..forward_context import get_forward_context
from .record import override, stock

_WRAPPERS = ("neural_compressor.", "deepspeed.")


def linear(self: nn.Linear, input: Tensor) -> Tensor:
    fused = get_forward_context().fused_linears
    if fused and self in fused and 0 < input.numel() <= FEW_TOKENS * self.in_features:
        return fused[self](input)
    return backends.of(input.device).kernels.linear(input, self.weight, self.bias)


def convolution(self: nn.Conv2d, input: Tensor) -> Tensor:
    kernels = backends.of(input.device).kernels
    is_plain = self.stride == self.dilation == (1, 1) and self.groups == 1 and self.padding_mode == "zeros"
    if is_plain and not isinstance(self.padding, str):
        return kernels.convolution(input, self.weight, self.bias, self.padding)
    wide = kernels.compute_dtype(input.dtype)
    if wide == input.dtype:
        return self._conv_forward(input, self.weight, self.bias)
    bias = None if self.bias is None else self.bias.to(wide)
    return self._conv_forward(input.to(wide), self.weight.to(wide), bias).to(input.dtype)


def patch_convolution(self: nn.Conv3d, input: Tensor) -> Tensor:
    """Convolve inputs of the kernel's own size as a matrix product, which is several times quicker."""
    is_plain = self.groups == 1 and self.padding == (0, 0, 0) and self.dilation == (1, 1, 1)
    if not is_plain or input.shape[1:] != self.weight.shape[1:]:
        return self._conv_forward(input, self.weight, self.bias)
    return backends.of(input.device).kernels.linear(input.flatten(1), self.weight.flatten(1), self.bias)[
        ..., None, None, None
    ]


class _Widening(torch.overrides.TorchFunctionMode):
    """Widens the products inside the quantizer's and DeepSpeed's layers."""

    def __torch_function__(
        self,
        function: Callable[..., Tensor],
        types: object,
        args: tuple[Tensor, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> Tensor:
        if function not in (torch.matmul, F.linear, F.conv2d) or kwargs or args[0].dtype != args[1].dtype:
            return function(*args, **(kwargs or {}))
        backend, dtype = backends.of(args[0].device), args[0].dtype
        if function is torch.matmul and args[1].ndim == 2 and args[1].T.is_contiguous():
            return backend.kernels.linear(args[0], args[1].T, None)
        wide = backend.kernels.compute_dtype(dtype)
        return function(*(arg.to(wide) if isinstance(arg, Tensor) else arg for arg in args)).to(dtype)


def widened(self: nn.Module, *args: object, **kwargs: object) -> Tensor:
    with _Widening():
        return stock(self, "forward")(*args, **kwargs)


_FORWARDS: dict[type, Callable[..., Tensor]] = {nn.Linear: linear, nn.Conv2d: convolution, nn.Conv3d: patch_convolution}


def apply(model: nn.Module, widen: bool) -> None:
    """Give these layers the back end's kernels. `widen` says that the device has no units for the model's dtype."""
    for module in model.modules():
        forward = _FORWARDS.get(type(module))
        if forward and "forward" not in vars(module) and type(module.weight) is nn.Parameter:
            override(module, "forward", forward)
        elif widen and type(module).__module__.startswith(_WRAPPERS) and hasattr(module, "weight"):
            override(module, "forward", widened)
