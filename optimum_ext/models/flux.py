"""Flux's joint attention over text and image tokens."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..layers.attention import attend, split_heads
from ..patches.record import stock
from ..patches.rule import Rule
from .base import Denoiser, Family, Pipeline
from .unet import processor_name

if TYPE_CHECKING:
    from diffusers.models.transformers.transformer_flux import FluxAttention


def obstacle(attention: "FluxAttention") -> str | None:
    name, processor = processor_name(attention), attention.processor
    if name != "FluxAttnProcessor" or getattr(processor, "_parallel_config", None):
        return f"its processor {name} is kept"
    return "its projections are fused" if attention.fused_projections else None


def attention(
    self: "FluxAttention",
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    **kwargs: Any,
) -> Any:
    if obstacle(self):
        return stock(self, "forward")(hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb, **kwargs)
    from diffusers.models.embeddings import apply_rotary_emb

    q, k, v = (split_heads(part(hidden_states), self.head_dim) for part in (self.to_q, self.to_k, self.to_v))
    q, k = self.norm_q(q), self.norm_k(k)
    if encoder_hidden_states is not None:
        parts = (self.add_q_proj, self.add_k_proj, self.add_v_proj)
        text_q, text_k, text_v = (split_heads(part(encoder_hidden_states), self.head_dim) for part in parts)
        text = (self.norm_added_q(text_q), self.norm_added_k(text_k), text_v)
        q, k, v = (torch.cat(pair, 2) for pair in zip(text, (q, k, v), strict=True))
    if image_rotary_emb is not None:
        q, k = apply_rotary_emb(q, image_rotary_emb), apply_rotary_emb(k, image_rotary_emb)
    mask = attention_mask
    if mask is not None and mask.ndim < 4:
        mask = mask[:, None, None] if mask.ndim == 2 else mask[None]
    output, _ = attend(self, q, k, v, mask)
    if encoder_hidden_states is None:
        return output
    length = encoder_hidden_states.shape[1]
    return self.to_out[1](self.to_out[0](output[:, length:])), self.to_add_out(output[:, :length])


class Flux(Denoiser):
    @property
    def layers(self) -> list[nn.Module]:
        return [*self.module.transformer_blocks, *self.module.single_transformer_blocks]


FAMILY = Family(
    names=("Flux",),
    rules={"FluxAttention": Rule(attention, obstacle=obstacle)},
    denoisers={"FluxTransformer2DModel": Flux},
    pipelines={"Flux": Pipeline()},
)
