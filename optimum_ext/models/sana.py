"""Sana. Its cross-attention is the UNet's; its self-attention is linear, with no softmax to fuse."""

from torch import Tensor, nn

from .base import Family, Pipeline
from .base.denoiser import KeysAndValues
from .unet import UNet


class Sana(UNet):
    block = "SanaTransformerBlock"

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.module.transformer_blocks)

    def project(self, text: Tensor) -> KeysAndValues:
        return super().project(self.module.caption_norm(self.module.caption_projection(text)))


FAMILY = Family(names=("Sana",), denoisers={"SanaTransformer2DModel": Sana}, pipelines={"Sana": Pipeline()})
