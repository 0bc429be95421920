"""The UNet and ControlNet of Stable Diffusion and SDXL. Sana and VAEs use their attention too."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .. import backends
from ..forward_context import precomputed_for
from ..layers.attention import attend, split_heads
from ..patches import origin
from ..patches.record import stock
from ..patches.sharding import own_heads
from .base import Denoiser, Family, PipelineSpec
from .base.attention_processors import (
    RULE,
    attention_shard,
    fallback_reason,
    feed_forward_shard,
    head_size,
    processor_name,
    project_out,
)
from .base.denoiser import KeysAndValues

if TYPE_CHECKING:
    from diffusers.models.attention_processor import Attention

_SCALED_BY_LAYER = ("AttnProcessor", "IPAdapterAttnProcessor")  # the others scale by the head size
_IP_ADAPTER = ("IPAdapterAttnProcessor", "IPAdapterAttnProcessor2_0")
_SANA = "SanaAttnProcessor2_0"  # norms all heads together
_SOFTMAX = ("AttnProcessor", "AttnProcessor2_0", _SANA, *_IP_ADAPTER)


def _heads(layer: "Attention", states: Tensor, norm: nn.Module | None = None) -> Tensor:
    size = head_size(layer)
    if norm is None:
        return split_heads(states, size)
    if processor_name(layer) == _SANA:
        return split_heads(norm(states), size)
    return norm(split_heads(states, size))


def keys_and_values(layer: "Attention", source: Tensor, cross: bool) -> tuple[Tensor, Tensor]:
    if cross and layer.norm_cross:
        source = layer.norm_encoder_hidden_states(source)
    return _heads(layer, layer.to_k(source), layer.norm_k), _heads(layer, layer.to_v(source))


def attention(
    self: "Attention",
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | tuple[Tensor, list[Tensor]] | None = None,
    attention_mask: Tensor | None = None,
    **kwargs: object,
) -> Tensor:
    """Compute self- or cross-attention. With an IP-Adapter, `encoder_hidden_states` holds its images' tokens too."""
    name = processor_name(self)
    text: Tensor | None
    if isinstance(encoder_hidden_states, tuple):
        text, images = encoder_hidden_states
    else:
        text, images = encoder_hidden_states, None
    regional = kwargs.get("ip_adapter_masks") is not None
    if name in _IP_ADAPTER and (images is None or regional):
        return stock(self, "forward")(hidden_states, encoder_hidden_states, attention_mask, **kwargs)
    states = hidden_states if self.spatial_norm is None else self.spatial_norm(hidden_states, kwargs.get("temb"))
    if hidden_states.ndim == 4:  # the VAE passes [B, C, H, W]
        states = states.flatten(2).transpose(1, 2)
    if self.group_norm is not None:
        states = self.group_norm(states.transpose(1, 2)).transpose(1, 2)
    q = _heads(self, self.to_q(states), self.norm_q)
    source = states if text is None else text
    k, v = precomputed_for(self) or keys_and_values(self, source, cross=text is not None)
    mask = attention_mask
    if mask is not None:  # [B, S] or [B or B * H, 1 or L, S]
        mask = mask.reshape(q.shape[0], -1, *mask.shape[-2:]) if mask.ndim > 2 else mask[:, None, None]
    scale = self.scale if name in _SCALED_BY_LAYER else None
    output, _ = attend(self, q, k, v, mask, scale=scale)
    if name in _IP_ADAPTER and images is not None:
        output = _add_images(self, output, q, images, scale)
    output = project_out(self, output)
    if hidden_states.ndim == 4:
        output = output.transpose(1, 2).reshape(hidden_states.shape)
    if self.residual_connection:
        output = output + hidden_states
    return output if self.rescale_output_factor == 1 else output / self.rescale_output_factor


def _add_images(layer: "Attention", output: Tensor, q: Tensor, images: list[Tensor], scale: float | None) -> Tensor:
    """Add the attention of the same queries to each IP-Adapter's image tokens. Its weights are never sharded."""
    adapter = layer.processor
    heads = own_heads(layer) or range(layer.heads)
    for states, strength, to_k, to_v in zip(images, adapter.scale, adapter.to_k_ip, adapter.to_v_ip, strict=False):
        is_on = any(strength) if isinstance(strength, list) else strength
        if is_on:
            k, v = (_heads(layer, part(states).flatten(1, -2))[:, heads.start : heads.stop] for part in (to_k, to_v))
            output = output + strength * attend(layer, q, k, v, scale=scale)[0]
    return output


class _ComplexOnHost(torch.overrides.TorchFunctionMode):
    """Runs FreeU's Fourier transforms on the host. Only real results go back to the device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if function is not torch.fft.fftn and not any(isinstance(one, Tensor) and one.is_complex() for one in args):
            return function(*args, **(kwargs or {}))
        result = function(*(one.cpu() if isinstance(one, Tensor) else one for one in args), **(kwargs or {}))
        return result.to(self.device) if isinstance(result, Tensor) and not result.is_complex() else result


class UNet(Denoiser):
    block = "BasicTransformerBlock"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        layers = [block.attn2 for block in self.module.modules() if origin(block) == self.block]
        self._cross_attentions = [layer for layer in layers if layer is not None and layer.is_cross_attention]

    @property
    def layers(self) -> list[nn.Module]:
        """None, so that it is compiled whole. Its convolutions lie outside the blocks that diffusers lists."""
        return []

    def run(self, forward: Callable[..., object], inputs: Mapping[str, object]) -> object:
        has_freeu = any(getattr(block, "s1", None) for block in getattr(self.module, "up_blocks", ()))
        if not has_freeu or backends.of(self.module.device).device.has_float64_and_complex:
            return forward(**inputs)
        with _ComplexOnHost(self.module.device):
            return forward(**inputs)

    def cross_attentions(self) -> list[nn.Module]:
        projection = self.module.config.get("encoder_hid_dim_type")
        if projection not in (None, "ip_image_proj") or getattr(self.module, "text_encoder_hid_proj", None):
            return []
        return [layer for layer in self._cross_attentions if not fallback_reason(layer)]

    def project(self, text: Tensor) -> KeysAndValues:
        return [keys_and_values(layer, text, cross=True) for layer in self.cross_attentions()]


class ControlNet(UNet):
    tensor_arguments = ("timestep", "conditioning_scale")
    ends_step = False  # the UNet follows


FAMILY = Family(
    names=("Stable Diffusion", "SDXL"),
    rules={"Attention": RULE},
    processors=dict.fromkeys(_SOFTMAX, attention),
    shards={"BasicTransformerBlock": (attention_shard("attn1"), attention_shard("attn2"), feed_forward_shard("ff"))},
    denoisers={"UNet2DConditionModel": UNet, "ControlNetModel": ControlNet},
    pipelines={
        "StableDiffusion": PipelineSpec(
            has_unet=True,
            freeu={"s1": 0.9, "s2": 0.2, "b1": 1.5, "b2": 1.6},
            compel="CompelForSD",
        ),
        "StableDiffusionXL": PipelineSpec(
            has_unet=True,
            freeu={"s1": 0.9, "s2": 0.2, "b1": 1.3, "b2": 1.4},
            compel="CompelForSDXL",
        ),
    },
)
