"""Llama, and the layers that decoders of its design share."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from .. import compat
from ..layers.attention import attend, kernel_backend, split_heads
from ..layers.cache import PagedKV
from ..patches.record import stock
from ..patches.rule import Rule, Shard, foreign_masks
from .base import Decoder, Family

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRMSNorm


def attention(
    self: "LlamaAttention",
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None = None,
    paged: PagedKV | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`paged` comes from the engine, through the stock layer, and supplies the cache and the mask."""
    if paged is None and foreign_masks(self):
        return stock(self, "forward")(hidden_states, position_embeddings, attention_mask, **kwargs)
    q, k, v = (split_heads(part(hidden_states), self.head_dim) for part in (self.q_proj, self.k_proj, self.v_proj))
    if "q_norm" in self._modules:
        q, k = self.q_norm(q), self.k_norm(k)
    q, k = kernel_backend(self, q).rotary(q, k, *position_embeddings)
    if paged is not None:
        k, v = paged.update(self, k, v)
        output, weights = attend(self, q, k, v, paged.mask, causal=True, scale=self.scaling, plain_mask=True)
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


def norm(self: "LlamaRMSNorm", hidden_states: Tensor) -> Tensor:
    weight = self.weight
    if hidden_states.dtype != weight.dtype:  # mixed precision: the fused kernels take one dtype
        return stock(self, "forward")(hidden_states)
    return kernel_backend(self, weight).rms_norm(hidden_states, weight, self.variance_epsilon)


ATTENTION = Rule(attention, obstacle=foreign_masks)
NORM = Rule(norm, attention=False)
ATTENTION_SHARD = Shard(
    ("q_proj",),
    ("o_proj",),
    keys=("k_proj", "v_proj"),
    head_size=lambda attention: attention.head_dim,
    counts=lambda heads, kv_heads, size: {"num_key_value_groups": heads // kv_heads},
)
MLP_SHARD = Shard(("gate_proj", "up_proj"), ("down_proj",))


def family(name: str, decoder: type[Decoder]) -> Family:
    """A family whose classes are Llama's under another name."""
    return Family(
        names=(name,),
        rules={f"{name}Attention": ATTENTION, f"{name}RMSNorm": NORM},
        shards={f"{name}Attention": (ATTENTION_SHARD,), f"{name}MLP": (MLP_SHARD,)},
        decoders={f"{name}Model": decoder},
    )


FAMILY = family("Llama", Decoder)
