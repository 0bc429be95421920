"""The causal autoencoders of Wan and Qwen-Image. Each half takes a chunk of frames, and a cache of the earlier ones."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from .base import Denoiser, Family

# For each convolution, its last input frames. Stock has None before the first chunk, and "Rep" where that skipped it.
FrameCache = list[Tensor | str | None]
_UPDATED_LISTS = ("feat_cache", "feat_idx")


class CausalHalf(Denoiser):
    """Runs an encoder or a decoder, whose `forward` updates the lists that it is given. A graph returns them instead.

    The cache keeps its shapes from the third chunk on, so a video of any length needs three graphs.
    """

    @property
    def layers(self) -> list[nn.Module]:
        """None, so that it is compiled whole. All of its blocks share the cache."""
        return []

    def run(self, forward: Callable[..., object], inputs: Mapping[str, Any]) -> tuple[object, dict[str, FrameCache]]:
        lists = {name: list(inputs[name]) for name in _UPDATED_LISTS if inputs.get(name) is not None}
        return forward(**{**inputs, **lists}), lists

    def finish(self, result: tuple[Tensor, dict[str, FrameCache]], inputs: Mapping[str, Any]) -> Tensor:
        frames, lists = result
        for name, items in lists.items():
            inputs[name][:] = items
        return frames


FAMILY = Family(
    denoisers=dict.fromkeys(("WanEncoder3d", "WanDecoder3d", "QwenImageEncoder3d", "QwenImageDecoder3d"), CausalHalf)
)
