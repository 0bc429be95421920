"""diffusers' `Attention`, as the UNet, ControlNet, the VAE and Sana use it.

The processor object stays in place and only chooses the path, because diffusers swaps processors and tests their
types whenever an adapter is loaded, scaled or removed.
"""

from typing import Any

from torch import Tensor

from ..compat import Module
from ..layers.attention import attend, split_heads
from .record import stock
from .rule import Rule, Shard

_SOFTMAX = ("AttnProcessor", "AttnProcessor2_0")


def processor_name(attention: Module) -> str:
    kind = type(attention.processor)
    return kind.__name__ if kind.__module__.startswith("diffusers.") else f"{kind.__module__}.{kind.__name__}"


def obstacle(attention: Module) -> str | None:
    name = processor_name(attention)
    return None if name in _SOFTMAX else f"its processor {name} is kept"


def attention(
    self: Module, hidden_states: Tensor, encoder_hidden_states: Any = None, attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:  # fmt: skip
    if obstacle(self):
        return stock(self, "forward")(hidden_states, encoder_hidden_states, attention_mask, **kwargs)
    states = hidden_states if self.spatial_norm is None else self.spatial_norm(hidden_states, kwargs.get("temb"))
    if hidden_states.ndim == 4:  # the VAE passes [B, C, H, W]
        states = states.flatten(2).transpose(1, 2)
    if self.group_norm is not None:
        states = self.group_norm(states.transpose(1, 2)).transpose(1, 2)
    context = states if encoder_hidden_states is None else encoder_hidden_states
    if encoder_hidden_states is not None and self.norm_cross:
        context = self.norm_encoder_hidden_states(context)
    size = self.inner_dim // self.heads
    q, k, v = (split_heads(x, size) for x in (self.to_q(states), self.to_k(context), self.to_v(context)))
    q = q if self.norm_q is None else self.norm_q(q)
    k = k if self.norm_k is None else self.norm_k(k)
    mask = attention_mask
    if mask is not None:  # [B, S] or [B or B * H, 1 or L, S]
        mask = mask.reshape(q.shape[0], -1, *mask.shape[-2:]) if mask.ndim > 2 else mask[:, None, None]
    output, _ = attend(self, q, k, v, mask, scale=self.scale if processor_name(self) == "AttnProcessor" else None)
    output = self.to_out[1](self.to_out[0](output))
    if hidden_states.ndim == 4:
        output = output.transpose(1, 2).reshape(hidden_states.shape)
    if self.residual_connection:
        output = output + hidden_states
    return output if self.rescale_output_factor == 1 else output / self.rescale_output_factor


def _attention_plan(at: str) -> Shard:
    return Shard(
        ("to_q", "to_k", "to_v"),
        "to_out.0",
        at=at,
        head_size=lambda attention: attention.inner_dim // attention.heads,
        counts=lambda heads, _, size: {"heads": heads, "sliceable_head_dim": heads, "inner_dim": heads * size},
        obstacle=obstacle,
    )


RULES = {"Attention": Rule(attention, obstacle=obstacle)}
SHARDS = {
    "BasicTransformerBlock": (
        _attention_plan("attn1"),
        _attention_plan("attn2"),
        Shard(("net.0.proj",), "net.2", at="ff"),
    )
}
