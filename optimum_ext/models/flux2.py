"""Flux 2 and klein: Flux's joint attention, then blocks that compute attention and MLP from one projection."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .. import backends
from ..layers.attention import split_heads
from ..patches.record import stock
from ..patches.rule import Rule, Shard
from . import flux
from .base import Denoiser, Family, PipelineSpec, attention_processors
from .base.attention_processors import attention_shard
from .base.prompt_encoder import PaddedPromptEncoder

if TYPE_CHECKING:
    from diffusers.models.transformers.transformer_flux2 import Flux2ParallelSelfAttention, Flux2PosEmbed


def parallel_attention(
    self: "Flux2ParallelSelfAttention",
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    **kwargs: object,
) -> Tensor:
    """Compute attention and the MLP side by side. A rank holds the same share of each."""
    projected = self.to_qkv_mlp_proj(hidden_states)
    whole_qkv, whole_mlp = 3 * self.inner_dim, self.mlp_mult_factor * self.mlp_hidden_dim
    qkv_width = projected.shape[-1] * whole_qkv // (whole_qkv + whole_mlp)
    q, k, v = (split_heads(states, self.head_dim) for states in projected[..., :qkv_width].chunk(3, -1))
    q, k = flux.rotated(self.norm_q(q), self.norm_k(k), image_rotary_emb)
    attended = attention_processors.attend_to_all(self, q, k, v, attention_mask)
    return self.to_out(torch.cat([attended, self.mlp_act_fn(projected[..., qkv_width:])], -1))


def rotary_tables(self: "Flux2PosEmbed", ids: Tensor) -> tuple[Tensor, ...]:
    """Compute stock's tables, in fp32 on a device with no float64.

    They cannot be planned on the host: a pipeline with reference images joins its ids on the device, at every step.
    """
    if backends.of(ids.device).device.has_float64_and_complex:
        return stock(self, "forward")(ids)
    angles = []
    for axis, width in enumerate(self.axes_dim):
        exponents = torch.arange(0, width, 2, dtype=torch.float32, device=ids.device) / width
        angles.append(ids[:, axis, None].float() / self.theta**exponents)
    doubled = torch.cat(angles, -1)[..., None].expand(-1, -1, 2).flatten(1)
    return doubled.cos(), doubled.sin()


class Flux2(Denoiser):
    batches_guidance = False
    step_caches = ("mag",)  # diffusers' first-block cache fails on blocks that join text and image


class MistralPromptEncoder(PaddedPromptEncoder):
    @property
    def text(self) -> nn.Module:
        return self.module.model.language_model


def _why_whole(layer: "Flux2ParallelSelfAttention") -> str | None:
    if layer.mlp_hidden_dim % layer.inner_dim:
        return "its MLP is not a whole number of times as wide as its heads"
    return attention_processors.fallback_reason(layer)


# Queries, keys, values and the MLP's halves lie side by side, each a multiple of the heads' width and cut as they are.
PARALLEL_SHARD = Shard(
    ("to_qkv_mlp_proj",),
    ("to_out",),
    at="attn",
    heads=lambda layer: layer.heads,
    head_size=lambda layer: layer.head_dim,
    fallback_reason=_why_whole,
)
FEED_FORWARD_SHARDS = tuple(Shard(("linear_in",), ("linear_out",), at=name) for name in ("ff", "ff_context"))
KLEIN_CLASSES = {
    "Text2Image": "Flux2KleinPipeline",
    "Image2Image": "Flux2KleinPipeline",
    "Inpainting": "Flux2KleinInpaintPipeline",
}

FAMILY = Family(
    names=("Flux 2", "Flux 2 klein"),
    rules={
        "Flux2Attention": attention_processors.RULE,
        "Flux2ParallelSelfAttention": attention_processors.RULE,
        "Flux2PosEmbed": Rule(rotary_tables, attention=False, avoids_wide_types=True),
    },
    processors={"Flux2AttnProcessor": flux.attention, "Flux2ParallelSelfAttnProcessor": parallel_attention},
    shards={
        "Flux2TransformerBlock": (attention_shard("attn"), *FEED_FORWARD_SHARDS),
        "Flux2SingleTransformerBlock": (PARALLEL_SHARD,),
    },
    denoisers={"Flux2Transformer2DModel": Flux2},
    text_encoders={"Qwen3ForCausalLM": PaddedPromptEncoder, "Mistral3ForConditionalGeneration": MistralPromptEncoder},
    pipelines={
        "Flux2": PipelineSpec(
            classes={"Text2Image": "Flux2Pipeline", "Image2Image": "Flux2Pipeline"},
            edits=True,
            joins_sources=True,
            follows_source=True,
            templates_prompts=True,
            own_defaults=True,
        ),
        "Flux2Klein": PipelineSpec(
            classes=KLEIN_CLASSES,
            edits=True,
            joins_sources=True,
            follows_source=True,
            templates_prompts=True,
            own_defaults=True,
        ),
    },
)
