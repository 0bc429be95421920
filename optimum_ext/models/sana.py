"""Sana. Its cross-attention is the UNet's; its self-attention is linear, with no softmax to fuse."""

from torch import Tensor, nn

from ..patches.rule import Shard
from .base import Family, PipelineSpec
from .base.attention_processors import attention_shard
from .base.denoiser import KeysAndValues
from .unet import UNet


class Sana(UNet):
    block = "SanaTransformerBlock"

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.module.transformer_blocks)

    def project(self, text: Tensor) -> KeysAndValues:
        return super().project(self.module.caption_norm(self.module.caption_projection(text)))


FEED_FORWARD_SHARD = Shard(("conv_inverted", "conv_depth"), ("conv_point",), at="ff")

FAMILY = Family(
    names=("Sana",),
    shards={"SanaTransformerBlock": (attention_shard("attn1"), attention_shard("attn2"), FEED_FORWARD_SHARD)},
    denoisers={"SanaTransformer2DModel": Sana},
    pipelines={
        "Sana": PipelineSpec(
            classes={"Text2Image": "SanaPipeline"}, controlnet_classes={"Text2Image": "SanaControlNetPipeline"}
        )
    },
)
