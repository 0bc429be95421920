"""The causal autoencoders of Wan and Qwen-Image. Each half takes a chunk of frames, and a cache of the earlier ones."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import backends
from ..patches.record import stock
from ..patches.rule import Rule
from .base import Denoiser, Family

if TYPE_CHECKING:
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d, WanRMS_norm

# For each convolution, its last input frames. Stock has None before the first chunk, and "Rep" where that skipped it.
FrameCache = list[Tensor | str | None]
_UPDATED_LISTS = ("feat_cache", "feat_idx")
_SHORTEST = 1e-12  # length that stock divides a pixel's channels by


def causal_convolution(self: "WanCausalConv3d", x: Tensor, cache_x: Tensor | None = None) -> Tensor:
    """Convolve frames with no padded copy of them. A first frame meets only the last slice of the filters."""
    backend = backends.of(x.device)
    columns, _, rows, _, earlier_frames, _ = self._padding
    if not backend.device.keeps_weight_layouts or self.stride != (1, 1, 1) or type(self.weight) is not nn.Parameter:
        return stock(self, "forward")(x, cache_x)
    weight: Tensor = self.weight
    if earlier_frames and cache_x is not None:
        x = torch.cat([cache_x.to(x.device), x], 2)
        earlier_frames -= cache_x.shape[2]
    if earlier_frames and x.shape[2] + earlier_frames == weight.shape[2]:
        weight = weight[:, :, earlier_frames:].contiguous()  # the other slices would meet only zeros
    elif earlier_frames:
        x = F.pad(x, (0, 0, 0, 0, earlier_frames, 0))
    return backend.kernels.convolution(x, weight, self.bias, (rows, columns))


def rms_norm(self: "WanRMS_norm", x: Tensor) -> Tensor:
    """Norm each pixel's channels, in fewer passes. On a CPU, torch's own norm is slow on all but the last axis."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    squares = wide.square().sum(1 if self.channel_first else -1, keepdim=True)
    normed = (wide * (squares.clamp(min=_SHORTEST**2).rsqrt() * self.scale)).to(x.dtype) * self.gamma
    return normed + self.bias if isinstance(self.bias, Tensor) else normed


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


_CONVOLUTION = Rule(causal_convolution, attention=False, suffices=True)
_NORM = Rule(rms_norm, attention=False)

FAMILY = Family(
    rules={
        "WanCausalConv3d": _CONVOLUTION,
        "WanRMS_norm": _NORM,
        "QwenImageCausalConv3d": _CONVOLUTION,
        "QwenImageRMS_norm": _NORM,
    },
    denoisers=dict.fromkeys(("WanEncoder3d", "WanDecoder3d", "QwenImageEncoder3d", "QwenImageDecoder3d"), CausalHalf),
)
