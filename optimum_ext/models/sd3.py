"""Stable Diffusion 3 and 3.5: joint attention, and in 3.5 Medium a second attention over the image alone."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from ..layers.attention import attend
from .base import Denoiser, Family, PipelineSpec, attention_processors
from .base.attention_processors import attention_shard, feed_forward_shard

if TYPE_CHECKING:
    from diffusers.models.attention_processor import Attention


def attention(
    self: "Attention",
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    *args: object,
    **kwargs: object,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute joint attention, or attention over the image alone. As in stock, a mask is ignored."""
    image = attention_processors.image_heads(self, hidden_states)
    if encoder_hidden_states is None:
        return attention_processors.project_out(self, attend(self, *image)[0])
    text = attention_processors.text_heads(self, encoder_hidden_states)
    output, _ = attend(self, *attention_processors.joined(text, image))
    return attention_processors.project_both_out(self, output, encoder_hidden_states.shape[1])


class Sd3(Denoiser):
    @property
    def layers(self) -> list[nn.Module]:
        return list(self.module.transformer_blocks)


FAMILY = Family(
    names=("SD3", "SD3.5"),
    processors={"JointAttnProcessor2_0": attention},
    shards={
        "JointTransformerBlock": (
            attention_shard("attn"),
            attention_shard("attn2"),
            feed_forward_shard("ff"),
            feed_forward_shard("ff_context"),
        )
    },
    denoisers={"SD3Transformer2DModel": Sd3},
    pipelines={"StableDiffusion3": PipelineSpec()},
)
