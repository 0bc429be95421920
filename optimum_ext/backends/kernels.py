"""The fused operations that layers call, with torch's own as the default."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from .experts import Experts, Routing, in_groups, in_tiles, product_by_expert
from .fused import Fuser

MASKED = -1e9  # finite, because a slice that is all -inf upsets Gaudi's softmax


def masked_value(dtype: torch.dtype) -> float:
    """Return what an additive mask holds where attention is barred. Twice this is still finite."""
    return max(MASKED, torch.finfo(dtype).min / 2)


def additive(keep: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a boolean mask into one that is added to the scores."""
    return torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, masked_value(dtype))


class Kernels:
    has_own_linear = False  # whether `linear` can beat torch's

    def prepare_mask(self, mask: Tensor, query: Tensor, plain: bool) -> tuple[Tensor, Tensor | None]:
        """Turn a 4-D torch mask into the kernel's kind, and say which query rows to keep (None for all).

        A plain mask is additive, holds only 0 and `masked_value`, and leaves a key open to every query.
        """
        return (mask if mask.dtype == torch.bool else mask.to(query.dtype)), None

    def finite_mask(self, mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Replace -inf in an additive mask by a value below every other entry, and say which rows keep a key."""
        low, barred = masked_value(dtype), mask.isinf()
        return mask.clamp(min=low).masked_fill(barred, 2 * low).to(dtype), ~barred.all(-1, keepdim=True)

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
        """Attend from [B, H, L, D] queries to [B, Hkv, S, D] keys. `causal` comes only with L == S and no mask."""
        grouped = q.shape[1] != k.shape[1]
        if grouped and q.shape[2] == 1 and (mask is None or mask.shape[1] == 1):
            # One token: a group's heads become queries of one head, so its keys are read once.
            folded = q.reshape(q.shape[0], k.shape[1], -1, q.shape[3])
            return F.scaled_dot_product_attention(folded, k, v, mask, dropout, scale=scale).reshape(*q.shape[:3], -1)
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=grouped)

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(hidden, weight.shape, weight, eps)

    def rotary_tables(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        """Turn stock's [B or 1, L, D] tables into what `rotate` takes. All layers of a step can share the result."""
        half = sin.shape[-1] // 2
        return cos[:, None], torch.cat([-sin[..., :half], sin[..., half:]], -1)[:, None]

    def rotate(self, states: Tensor, *tables: Tensor) -> Tensor:
        """Rotate [B, H, L, D] queries or keys."""
        cos, signed_sin = tables
        first, second = states.chunk(2, -1)
        return torch.addcmul(states * cos, torch.cat([second, first], -1), signed_sin)

    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(hidden, weight, bias)

    def convolution(self, states: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, ...]) -> Tensor:
        """Convolve images or videos with a stride of one. `padding` is of rows and columns; frames get none."""
        if weight.ndim == 4:
            return F.conv2d(states, weight, bias, padding=padding)
        if states.shape[2] == 1 and weight.shape[2] == 1:
            return F.conv2d(states[:, :, 0], weight[:, :, 0], bias, padding=padding)[:, :, None]
        return F.conv3d(states, weight, bias, padding=(0, *padding))

    def experts(self, hidden: Tensor, routing: Routing, experts: Experts) -> Tensor:
        """Sum the experts that each of [tokens, hidden size] states has chosen, by their weights, into a new tensor."""
        if hidden.is_cpu and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            return in_groups(hidden, routing, experts, functools.partial(product_by_expert, self.linear))
        return in_tiles(hidden, routing, experts)

    def why_not_native(self) -> str | None:
        """Say why this back end's own compiled kernels cannot run here. None if they can, or if it has none."""
        return None

    def fuser(self, narrows_weights: bool) -> Fuser | None:
        """Return what binds one decoder to fused kernels, if this back end has those."""
        return None

    def compute_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype in which this device multiplies matrices of `dtype` fastest."""
        return dtype
