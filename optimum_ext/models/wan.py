"""Wan 2.1 and 2.2: self-attention over a video's tokens, then cross-attention to a text and perhaps to an image."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING

from torch import Tensor, nn

from ..forward_context import precomputed_for
from ..layers.attention import attend, split_heads
from ..patches.record import stock
from ..patches.rule import Rule
from .base import Denoiser, Family, PipelineSpec, attention_processors
from .base.attention_processors import attention_shard, feed_forward_shard
from .base.denoiser import Plan

if TYPE_CHECKING:
    from diffusers.models.transformers.transformer_wan import WanAttention, WanRotaryPosEmbed

_TEXT_TOKENS = 512  # as stock assumes; an image's tokens come before them


def attention(
    self: "WanAttention",
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    rotary_emb: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Compute self- or cross-attention. The norms on queries and keys span all heads."""
    size = attention_processors.head_size(self)
    image = None
    source = hidden_states if encoder_hidden_states is None else encoder_hidden_states
    if self.add_k_proj is not None:
        start = source.shape[1] - _TEXT_TOKENS
        image, source = source[:, :start], source[:, start:]
    q = split_heads(self.norm_q(self.to_q(hidden_states)), size)
    k, v = split_heads(self.norm_k(self.to_k(source)), size), split_heads(self.to_v(source), size)
    if rotary_emb is not None:
        cos, sin = (table[0, :, 0, ::2] for table in rotary_emb)  # each value is there twice
        q, k = attention_processors.rotate_pairs(q, cos, sin), attention_processors.rotate_pairs(k, cos, sin)
    if encoder_hidden_states is None:
        return attention_processors.project_out(self, attention_processors.attend_to_all(self, q, k, v, attention_mask))
    output, _ = attend(self, q, k, v, attention_mask)
    if image is not None and image.shape[1]:
        k, v = split_heads(self.norm_added_k(self.add_k_proj(image)), size), split_heads(self.add_v_proj(image), size)
        output = output + attend(self, q, k, v)[0]
    return attention_processors.project_out(self, output)


def rotary_tables(self: "WanRotaryPosEmbed", hidden_states: Tensor) -> tuple[Tensor, ...]:
    return precomputed_for(self) or stock(self, "forward")(hidden_states)


class Wan(Denoiser):
    batches_guidance = False
    step_caches = ("first_block", "mag")

    @property
    def rotary(self) -> nn.Module:
        return self.module.rope

    def plan_sources(self, inputs: Mapping[str, Tensor]) -> tuple[object, ...]:
        return (inputs["hidden_states"].shape,)

    def plan(self, inputs: Mapping[str, Tensor], padded: bool) -> Plan:
        on_host = {name: table.cpu() for name, table in self.rotary.named_buffers()}
        template = SimpleNamespace(**vars(self.rotary), **on_host)
        return Plan(type(self.module.rope).forward(template, inputs["hidden_states"]))


FAMILY = Family(
    names=("Wan 2.1", "Wan 2.2"),
    rules={
        "WanAttention": attention_processors.RULE,
        "WanRotaryPosEmbed": Rule(rotary_tables, attention=False),
    },
    processors={"WanAttnProcessor": attention},
    shards={"WanTransformerBlock": (attention_shard("attn1"), attention_shard("attn2"), feed_forward_shard("ffn"))},
    denoisers={"WanTransformer3DModel": Wan},
    pipelines={"Wan": PipelineSpec(makes_video=True, fp32_parts=("vae",), cuts_prompts=True)},
)
