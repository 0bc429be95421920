"""diffusers' attention modules, whose processor says what they compute.

The processor object stays in place and only chooses the path, because diffusers swaps processors and tests their
types whenever an adapter is loaded, scaled or removed.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ... import compat
from ...layers.attention import attend, split_heads
from ...patches.record import stock
from ...patches.rule import Rule, Shard

if TYPE_CHECKING:
    from diffusers.models.attention_processor import Attention

FORWARDS: dict[str, Callable[..., object]] = {}  # all families' `processors`
LINEAR = "SanaLinearAttnProcessor2_0"
Heads = tuple[Tensor, Tensor, Tensor]  # queries, keys and values, as [B, H, L, D]


def processor_name(layer: "Attention") -> str:
    """Name a layer's processor. One from outside diffusers gets its full path, so that it matches none of ours."""
    processor_class = type(layer.processor)
    if processor_class.__module__.startswith("diffusers."):
        return processor_class.__name__
    return f"{processor_class.__module__}.{processor_class.__name__}"


def fallback_reason(layer: "Attention") -> str | None:
    """Say why a layer must run stock's processor."""
    name = processor_name(layer)
    parallel = compat.diffusers.context_parallel(layer.processor)
    if name == LINEAR:
        return "it is linear attention, with no softmax to fuse"
    if name not in FORWARDS or (parallel is not None and (parallel.ring_degree > 1 or layer.training)):
        return f"its processor {name} is kept"
    if (backend := compat.diffusers.chosen_backend(layer.processor)) not in (None, "native"):
        return f"its attention back end {backend} is kept"
    runs_fused = name in ("FluxAttnProcessor", "Flux2AttnProcessor", "WanAttnProcessor") and layer.fused_projections
    return "its projections are fused" if runs_fused else None


def forward(layer: "Attention", *args: object, **kwargs: object) -> object:
    """Run the family's `forward` for the layer's current processor, or else stock's."""
    if fallback_reason(layer):
        return stock(layer, "forward")(*args, **kwargs)
    return FORWARDS[processor_name(layer)](layer, *args, **kwargs)


RULE = Rule(forward, fallback_reason=fallback_reason)


def head_size(layer: "Attention") -> int:
    return layer.inner_dim // layer.heads


def image_heads(layer: "Attention", states: Tensor) -> Heads:
    return _heads(layer, states, (layer.to_q, layer.to_k, layer.to_v), layer.norm_q, layer.norm_k)


def text_heads(layer: "Attention", states: Tensor) -> Heads:
    projections = (layer.add_q_proj, layer.add_k_proj, layer.add_v_proj)
    return _heads(layer, states, projections, layer.norm_added_q, layer.norm_added_k)


def _heads(
    layer: "Attention",
    states: Tensor,
    projections: tuple[nn.Module, ...],
    norm_q: nn.Module | None,
    norm_k: nn.Module | None,
) -> Heads:
    q, k, v = (split_heads(projection(states), head_size(layer)) for projection in projections)
    if norm_q is not None:
        q = norm_q(q)
    if norm_k is not None:
        k = norm_k(k)
    return q, k, v


def joined(text: Heads, image: Heads) -> Heads:
    """Join the two into one sequence, with the text first."""
    q, k, v = (torch.cat(pair, 2) for pair in zip(text, image, strict=True))
    return q, k, v


def project_out(layer: "Attention", output: Tensor) -> Tensor:
    return layer.to_out[1](layer.to_out[0](output))


def project_both_out(layer: "Attention", output: Tensor, text_length: int) -> tuple[Tensor, Tensor]:
    """Split a joint output into the image's part and the text's, and project each."""
    text, image = output[:, :text_length], output[:, text_length:]
    image = project_out(layer, image)
    if layer.to_add_out is not None:  # SD3's last block has none
        text = layer.to_add_out(text)
    return image, text


def as_real(table: Tensor) -> Tensor:
    """Turn a complex rotary table into one twice as wide, with cosines and sines in turn."""
    return torch.view_as_real(table).flatten(-2) if table.is_complex() else table


def rotate_pairs(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each two neighbours in [B, H, L, D] as one complex number, by [L, D / 2] tables."""
    real, imaginary = states.unflatten(-1, (-1, 2)).unbind(-1)
    rotated = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)
    return rotated.flatten(-2).to(states.dtype)


def attend_to_all(layer: "Attention", q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Compute self-attention over all tokens, including those that other ranks hold under context parallelism."""
    if mask is not None and mask.ndim < 4:
        mask = mask[:, None, None] if mask.ndim == 2 else mask[None]
    if compat.diffusers.context_parallel(layer.processor) is None:
        return attend(layer, q, k, v, mask)[0]

    def kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return attend(layer, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask)[0].reshape(q.shape)

    q, k, v = (states.transpose(1, 2) for states in (q, k, v))
    return compat.diffusers.ulysses_attention(layer.processor, q, k, v, mask, kernel).flatten(2)


def attention_shard(at: str) -> Shard:
    return Shard(
        ("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj"),
        ("to_out.0", "to_add_out"),
        norms=("norm_q", "norm_k", "norm_added_k"),
        at=at,
        head_size=head_size,
        counts=lambda heads, _, size: {"heads": heads, "sliceable_head_dim": heads, "inner_dim": heads * size},
        fallback_reason=lambda layer: None if processor_name(layer) == LINEAR else fallback_reason(layer),
    )


def feed_forward_shard(at: str) -> Shard:
    return Shard(("net.0.proj",), ("net.2",), at=at)
