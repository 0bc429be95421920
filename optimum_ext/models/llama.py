"""Attention and norms of Llama, Mistral and Qwen2."""

from typing import Any

from torch import Tensor

from .. import backends, compat
from ..compat import Module
from ..layers.attention import attend, split_heads
from ..patches.record import stock
from ..patches.rule import Rule, Shard, foreign_masks

FAMILIES = ("Llama", "Mistral", "Qwen2")


def _kernels(module: Module, tensor: Tensor) -> backends.Backend:
    """`use_flash_attention=False` leaves out all of a vendor's fused kernels, so that one option avoids any of them."""
    return backends.of(tensor.device) if module._optimum_ext.options.use_flash_attention else backends.TORCH


def attention(
    self: Module,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None = None,
    static_step: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`static_step` comes from static generation, through the stock layer, and supplies the cache and the mask."""
    if static_step is None and foreign_masks(self):
        return stock(self, "forward")(hidden_states, position_embeddings, attention_mask, **kwargs)
    q, k, v = (split_heads(part(hidden_states), self.head_dim) for part in (self.q_proj, self.k_proj, self.v_proj))
    q, k = _kernels(self, q).rotary(q, k, *position_embeddings)
    if static_step is not None:
        k, v, mask = static_step.exchange(self, k, v)
        output, weights = attend(self, q, k, v, mask, causal=True, scale=self.scaling, plain_mask=True)
    else:
        k, v = compat.update_cache(k, v, self.layer_idx, position_embeddings, kwargs)
        output, weights = attend(
            self,
            q,
            k,
            v,
            attention_mask,
            causal=kwargs.get("is_causal") is not False,
            scale=self.scaling,
            dropout=self.attention_dropout if self.training else 0.0,
            weights=compat.wants_attention_weights(self, kwargs),
        )
    return self.o_proj(output), weights


def norm(self: Module, hidden_states: Tensor) -> Tensor:
    weight = self.weight
    if hidden_states.dtype != weight.dtype:  # mixed precision: the fused kernels take one dtype
        return stock(self, "forward")(hidden_states)
    return _kernels(self, weight).rms_norm(hidden_states, weight, self.variance_epsilon)


def sliding_window(attention: Module) -> int | None:
    """Qwen2 sets a window for each layer, Mistral one for all, and Llama has none."""
    owner = attention.config if attention.config.model_type == "mistral" else attention
    return getattr(owner, "sliding_window", None)


RULES = {
    **{f"{family}Attention": Rule(attention, obstacle=foreign_masks) for family in FAMILIES},
    **{f"{family}RMSNorm": Rule(norm, attention=False) for family in FAMILIES},
}
_ATTENTION = Shard(
    ("q_proj",),
    "o_proj",
    keys=("k_proj", "v_proj"),
    head_size=lambda attention: attention.head_dim,
    counts=lambda heads, kv_heads, size: {"num_key_value_groups": heads // kv_heads},
)
SHARDS = {
    **{f"{family}Attention": (_ATTENTION,) for family in FAMILIES},
    **{f"{family}MLP": (Shard(("gate_proj", "up_proj"), "down_proj"),) for family in FAMILIES},
}
