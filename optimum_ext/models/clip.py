"""Encoder attention: both towers of CLIP and SigLIP, and the vision tower of Idefics3 and SmolVLM."""

from typing import Any

from torch import Tensor

from .. import compat
from ..compat import Module
from ..layers.attention import attend, split_heads
from ..patches.record import stock
from ..patches.rule import Rule, Shard, foreign_masks


def attention(
    self: Module,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    causal_attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    mask = attention_mask
    if causal_attention_mask is not None:  # transformers 4 passes CLIP's triangle apart from the padding
        mask = causal_attention_mask if mask is None else mask + causal_attention_mask
    if foreign_masks(self):
        return stock(self, "forward")(hidden_states, mask, **kwargs)
    q, k, v = (split_heads(part(hidden_states), self.head_dim) for part in (self.q_proj, self.k_proj, self.v_proj))
    output, weights = attend(
        self,
        q,
        k,
        v,
        mask,
        causal=kwargs.get("is_causal", False),
        scale=self.scale,
        dropout=self.dropout if self.training else 0.0,
        weights=compat.wants_attention_weights(self, kwargs),
    )
    return self.out_proj(output), weights


_ATTENTION = Shard(
    ("q_proj", "k_proj", "v_proj"),
    "out_proj",
    head_size=lambda attention: attention.head_dim,
    counts=lambda heads, kv_heads, size: {"num_heads": heads},
)
_FAMILIES = ("CLIP", "Siglip", "Idefics3Vision", "SmolVLMVision")
# GaudiCLIPAttention is optimum-habana's copy, which scrambles the heads and drops the softmax scale.
_CLASSES = [*(f"{family}Attention" for family in _FAMILIES), "GaudiCLIPAttention"]

RULES = dict.fromkeys(_CLASSES, Rule(attention, obstacle=foreign_masks))
SHARDS = {
    **dict.fromkeys(_CLASSES, (_ATTENTION,)),
    **{f"{family}MLP": (Shard(("fc1",), "fc2"),) for family in _FAMILIES},
}
