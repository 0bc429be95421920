"""SigLIP. Its text tower pools the last position, so a text keeps its length."""

from torch import nn

from . import clip
from .base import Family, Tower


class SiglipVision(Tower):
    def parts_after(self, depth: int) -> list[nn.Module]:
        pooling = [self.module.head] if hasattr(self.module, "head") else []
        return super().parts_after(depth) + pooling


FAMILY = Family(
    names=("SigLIP",),
    rules={"SiglipAttention": clip.ATTENTION},
    shards={"SiglipAttention": (clip.ATTENTION_SHARD,), "SiglipMLP": (clip.MLP_SHARD,)},
    towers={
        **dict.fromkeys(("SiglipVisionModel", "SiglipVisionTransformer"), SiglipVision),
        **dict.fromkeys(("SiglipTextModel", "SiglipTextTransformer"), Tower),
    },
    text_towers={"siglip": Tower},
)
