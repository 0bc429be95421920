"""Flux: joint attention over text and image tokens, with rotary tables that stock computes in float64."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .. import backends
from ..forward_context import precomputed_for
from ..patches.record import stock
from ..patches.rule import Rule, Shard
from .base import Denoiser, Family, PipelineSpec, attention_processors
from .base.attention_processors import attention_shard, feed_forward_shard
from .base.denoiser import Plan
from .base.family import image_classes

if TYPE_CHECKING:
    from diffusers.models.transformers.transformer_flux import FluxAttention, FluxPosEmbed


def rotated(q: Tensor, k: Tensor, tables: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor]:
    if tables is None:
        return q, k
    cos, sin = (table[:, ::2].to(q.device) for table in tables)  # each value is there twice
    return attention_processors.rotate_pairs(q, cos, sin), attention_processors.rotate_pairs(k, cos, sin)


def attention(
    self: "FluxAttention",
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    **kwargs: object,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute joint attention. A single-stream block joins its text and image, and projects the output, itself."""
    q, k, v = attention_processors.image_heads(self, hidden_states)
    if encoder_hidden_states is not None:
        q, k, v = attention_processors.joined(attention_processors.text_heads(self, encoder_hidden_states), (q, k, v))
    q, k = rotated(q, k, image_rotary_emb)
    output = attention_processors.attend_to_all(self, q, k, v, attention_mask)
    if encoder_hidden_states is None:
        return output
    return attention_processors.project_both_out(self, output, encoder_hidden_states.shape[1])


def rotary_tables(self: "FluxPosEmbed", ids: Tensor) -> tuple[Tensor, ...]:
    """Return the plan's tables, or else compute stock's where there is float64."""
    if planned := precomputed_for(self):
        return planned
    device = ids.device if backends.of(ids.device).device.has_float64_and_complex else "cpu"
    return tuple(table.to(ids.device) for table in stock(self, "forward")(ids.to(device)))


class Flux(Denoiser):
    batches_guidance = False
    step_caches = ("first_block", "mag")

    @property
    def rotary(self) -> nn.Module:
        return self.module.pos_embed

    def plan_sources(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return inputs["txt_ids"], inputs["img_ids"]

    def plan(self, inputs: Mapping[str, Tensor], padded: bool) -> Plan:
        parts = [ids.cpu()[0] if ids.ndim == 3 else ids.cpu() for ids in self.plan_sources(inputs)]
        return Plan(stock(self.rotary, "forward")(torch.cat(parts)))


# The MLP is four times as wide as the heads, so each quarter of it is cut as they are.
SINGLE_BLOCK_SHARD = Shard(
    ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"),
    ("proj_out",),
    heads=lambda block: block.attn.heads,
    head_size=lambda block: block.attn.head_dim,
    counts=lambda heads, _, size: {"attn.heads": heads, "attn.inner_dim": heads * size},
    fallback_reason=lambda block: attention_processors.fallback_reason(block.attn),
)

FAMILY = Family(
    names=("Flux", "Flux Kontext", "Flux Fill"),
    rules={
        "FluxAttention": attention_processors.RULE,
        "FluxPosEmbed": Rule(rotary_tables, attention=False, avoids_wide_types=True),
    },
    processors={"FluxAttnProcessor": attention},
    shards={
        "FluxTransformerBlock": (attention_shard("attn"), feed_forward_shard("ff"), feed_forward_shard("ff_context")),
        "FluxSingleTransformerBlock": (SINGLE_BLOCK_SHARD,),
    },
    denoisers={"FluxTransformer2DModel": Flux},
    pipelines={
        "Flux": PipelineSpec(compel="CompelForFlux"),
        "FluxKontext": PipelineSpec(
            classes={**image_classes("FluxKontext"), "Image2Image": "FluxKontextPipeline"},
            edits=True,
            own_defaults=True,
            compel="CompelForFlux",
        ),
        "FluxFill": PipelineSpec(classes={"Inpainting": "FluxFillPipeline"}, own_defaults=True, compel="CompelForFlux"),
    },
)
