"""A CPU's kernels: our own product for a few rows, and for more the fastest of torch's."""

import functools
import math
import platform

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import compat
from ..errors import warn
from . import cpu_attention
from .experts import Experts, Routing
from .fused import FEW_TOKENS, Fuser, Projection
from .kernels import Kernels
from .native import ops
from .native.fuser import NativeFuser
from .procfs import proc_field

_INTEL = proc_field("/proc/cpuinfo", "vendor_id") == "GenuineIntel"
_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_BF16_UNITS = _ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported() and torch.cpu._is_avx512_bf16_supported()
_SMALL_WEIGHT = 1 << 16  # elements; below this, setting another kernel up costs more than it saves
_FEW_PIXELS = 32  # in a batch; with fewer, transforming a convolution's filters costs more than it saves
_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# MKL leaves cores idle on a short product, and on AMD never uses AVX-512. Its other long products beat oneDNN's.
_ONEDNN_ROWS: float
if not _ONEDNN:
    _ONEDNN_ROWS = 0
elif not _AVX512:
    _ONEDNN_ROWS = 128
elif _INTEL:
    _ONEDNN_ROWS = 512
else:
    _ONEDNN_ROWS = math.inf


class CpuKernels(Kernels):
    has_own_linear = True

    def compute_dtype(self, dtype: torch.dtype) -> torch.dtype:
        native = dtype == torch.float64 or (dtype == torch.bfloat16 and _BF16_UNITS)
        return dtype if native else torch.float32

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        dropout: float,
        causal: bool,
        scale: float | None,
        softmax_mode: str = "None",
        recompute: bool | None = None,
    ) -> Tensor:
        wide = self.compute_dtype(q.dtype)
        if wide == q.dtype:
            if mask is None and not (causal or dropout or softmax_mode == "fp32") and cpu_attention.suits(q, k):
                return cpu_attention.in_products(q, k, v, scale)
            return super().attention(q, k, v, mask, dropout, causal, scale)
        if mask is not None and mask.is_floating_point():
            mask = mask.to(wide)
        return super().attention(q.to(wide), k.to(wide), v.to(wide), mask, dropout, causal, scale).to(q.dtype)

    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        dtype = hidden.dtype
        if dtype != weight.dtype or dtype == torch.float64 or torch.is_autocast_enabled("cpu"):
            return F.linear(hidden, weight, bias)
        if torch.compiler.is_compiling() and hidden.numel() == hidden.shape[-1] and not torch.is_grad_enabled():
            # Inductor makes one loop of this, which widens in registers and is fused with its neighbours.
            output = (hidden.float()[..., None, :] * weight.float()).sum(-1)
            return (output if bias is None else output + bias).to(dtype)
        if _is_native(hidden, projection := Projection(weight, bias)):
            return ops.Product(projection)(hidden if dtype in ops.STATE_DTYPES else hidden.float()).to(dtype)
        wide, rows = self.compute_dtype(dtype), hidden.shape[:-1].numel()
        if wide != dtype and rows > 1:
            return self.linear(hidden.to(wide), weight.to(wide), None if bias is None else bias.to(wide)).to(dtype)
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or weight.numel() < _SMALL_WEIGHT:
            return F.linear(hidden, weight, bias)
        if 1 < rows <= _ONEDNN_ROWS:
            return torch.ops.mkldnn._linear_pointwise(hidden, weight, bias, "none", [], "")  # it has no backward pass
        return F.linear(hidden, weight, bias)

    def convolution(self, states: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, ...]) -> Tensor:
        dtype = states.dtype
        if dtype != weight.dtype or torch.is_autocast_enabled("cpu"):
            return super().convolution(states, weight, bias, padding)
        if (wide := self.compute_dtype(dtype)) != dtype:
            wide_bias = None if bias is None else bias.to(wide)
            return self.convolution(states.to(wide), weight.to(wide), wide_bias, padding).to(dtype)
        if not _suits_winograd(states, weight, bias, padding):
            return super().convolution(states, weight, bias, padding)
        if weight.ndim == 4:
            return ops.convolve(states[:, :, None], weight[:, :, None], bias)[:, :, 0]
        return ops.convolve(states, weight, bias)

    def experts(self, hidden: Tensor, routing: Routing, experts: Experts) -> Tensor:
        has_few_tokens_each = routing.expert_ids.numel() <= FEW_TOKENS * len(experts.down)
        if has_few_tokens_each and _allows_native(hidden) and ops.can_mix(experts) and ops.why_absent() is None:
            return ops.mix(hidden, routing, experts)
        return super().experts(hidden, routing, experts)

    def why_not_native(self) -> str | None:
        return ops.why_absent()

    def fuser(self, narrows_weights: bool) -> Fuser | None:
        return None if ops.why_absent() else NativeFuser(narrows_weights)

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        if hidden.numel() != weight.numel() or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return super().rms_norm(hidden, weight, eps)
        # Torch's is a dozen small ops. One row's scale is a plain number.
        length = torch.linalg.vector_norm(hidden, dtype=torch.promote_types(hidden.dtype, torch.float32)).item()
        return hidden.mul((length * length / weight.numel() + eps) ** -0.5 if length else 0).mul_(weight)


def _allows_native(hidden: Tensor) -> bool:
    """Whether a native kernel may run just now. It has no backward pass, and no tracer sees it."""
    return not (torch.is_grad_enabled() or compat.torch.is_traced() or type(hidden) is not Tensor or hidden.is_nested)


def _is_native(hidden: Tensor, projection: Projection) -> bool:
    """Whether the native product can take a call."""
    if not _allows_native(hidden):
        return False
    weight, bias = projection
    is_few = weight.numel() >= _SMALL_WEIGHT and 0 < hidden.numel() <= FEW_TOKENS * weight.shape[-1]
    is_valid = hidden.shape[-1:] == weight.shape[-1:] and (bias is None or bias.dtype == weight.dtype)
    return is_few and is_valid and ops.Product.fits(projection) and ops.why_absent() is None


def _suits_winograd(states: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, ...]) -> bool:
    """Whether the native convolution can take a call, and is the faster one. It leaves invalid calls to torch."""
    if not _allows_native(states) or states.ndim != weight.ndim:
        return False
    is_3x3 = weight.shape[-2:] == (3, 3) and padding == (1, 1)
    is_valid = states.shape[1] == weight.shape[1] and states.shape[2:-2] >= weight.shape[2:-2]
    is_large = weight.numel() >= _SMALL_WEIGHT and states.numel() >= _FEW_PIXELS * weight.shape[1]
    tensors = [weight] if bias is None else [weight, bias]
    is_plain = all(tensor.dtype == torch.float32 and ops.is_plain(tensor.detach()) for tensor in tensors)
    return is_3x3 and is_valid and is_large and is_plain and _has_native_convolution()


@functools.cache
def _has_native_convolution() -> bool:
    if reason := ops.why_absent():
        warn(f"Convolutions run in torch's kernels, which are slower than the native ones, because {reason}.")
    return reason is None
