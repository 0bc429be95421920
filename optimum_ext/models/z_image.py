"""Z-Image: one stream of image and text tokens. Stock passes lists of any lengths, and rotates by complex numbers."""

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from .. import backends, compat
from ..errors import Fallback
from ..forward_context import get_forward_context
from ..patches import is_patched
from ..patches.record import stock
from ..patches.rule import Rule, Shard
from .base import Denoiser, Family, PipelineSpec, attention_processors
from .base.attention_processors import as_real, attention_shard
from .base.denoiser import Plan
from .base.family import image_classes
from .base.prompt_encoder import PromptEncoder, padded_length, with_length

if TYPE_CHECKING:
    from diffusers import ZImageTransformer2DModel
    from diffusers.models.attention_processor import Attention

_TEXT_LENGTHS = (128, 512)
_INPUT_NAMES = {"x", "t", "cap_feats", "return_dict", "joint_attention_kwargs"}
_PATCH_SIZE = 2  # and one frame deep; stock's default, which no pipeline changes
_PATCH_KEY = f"{_PATCH_SIZE}-1"


def attention(
    self: "Attention",
    hidden_states: Tensor,
    encoder_hidden_states: None = None,
    attention_mask: Tensor | None = None,
    freqs_cis: Tensor | None = None,
) -> Tensor:
    """Compute self-attention. Each row has its own rotary table, since an image's positions start after its text."""
    q, k, v = attention_processors.image_heads(self, hidden_states)
    if freqs_cis is not None:
        cos, sin = as_real(freqs_cis)[:, None].unflatten(-1, (-1, 2)).unbind(-1)
        q, k = attention_processors.rotate_pairs(q, cos, sin), attention_processors.rotate_pairs(k, cos, sin)
    return attention_processors.project_out(self, attention_processors.attend_to_all(self, q, k, v, attention_mask))


def _real_embedder(model: "ZImageTransformer2DModel") -> Callable[[Tensor], Tensor]:
    """Copy stock's rotary embedder, with tables of real numbers."""
    embedder = copy.copy(model.rope_embedder)
    tables = embedder.precompute_freqs_cis(embedder.axes_dims, embedder.axes_lens, theta=embedder.theta)
    embedder.freqs_cis = list(map(as_real, tables))
    return embedder


def forward(self: "ZImageTransformer2DModel", *args: object, **kwargs: object) -> object:
    """Run stock's `forward`, on real numbers where the device has no complex ones."""
    if backends.of(self.device).device.has_float64_and_complex:
        return stock(self, "forward")(*args, **kwargs)
    own = self.rope_embedder
    try:
        self.rope_embedder = _real_embedder(self)
        return stock(self, "forward")(*args, **kwargs)
    finally:
        self.rope_embedder = own


def _stacked(rows: list[Tensor], length: int) -> Tensor:
    """Stack [tokens, ...] rows, each cut or padded to `length`."""
    return torch.stack([with_length(row.movedim(0, -1), length).movedim(-1, 0) for row in rows])


class ZImage(Denoiser):
    """Runs whole batches. Stock fills each prompt and image up to 32 tokens' multiple with a token that is attended to.

    Any padding past that is masked, and moves no position.
    """

    plan_reads_prompt = True

    def plan_sources(self, inputs: Mapping[str, Any]) -> tuple[object, ...]:
        if not inputs.keys() <= _INPUT_NAMES or not isinstance(inputs["x"][0], Tensor):
            raise Fallback("it is given more than images and prompts")
        return *inputs["cap_feats"], [image.shape for image in inputs["x"]]

    def plan(self, inputs: Mapping[str, Any], padded: bool) -> Plan:
        attentions: list[Any] = [block.attention for block in self.layers]
        if not all(is_patched(layer) and not attention_processors.fallback_reason(layer) for layer in attentions):
            raise Fallback("it has an attention processor that needs stock's own rotary tables")
        if len({image.shape for image in inputs["x"]}) > 1:
            raise Fallback("its images differ in size")
        blanks = [torch.empty(image.shape) for image in inputs["x"]]
        prompts = [prompt.cpu() for prompt in inputs["cap_feats"]]
        _, texts, _, image_positions, text_positions, _, fillers = self.module.patchify_and_embed(
            blanks, prompts, _PATCH_SIZE, 1
        )
        lengths = torch.tensor([len(text) for text in texts])
        length = padded_length(int(lengths.max()), _TEXT_LENGTHS) if padded else int(lengths.max())
        keep = torch.arange(length) < lengths[:, None]
        embedder = _real_embedder(self.module)
        return Plan(
            inputs={
                "cap_feats": _stacked(texts, length),
                "is_filler": _stacked(fillers, length),
                "keep": keep if padded or not keep.all() else None,
                "image_table": torch.stack(list(map(embedder, image_positions))),
                "text_table": _stacked(list(map(embedder, text_positions)), length),
            }
        )

    def run(self, forward: Callable[..., object], inputs: Mapping[str, Any]) -> list[Tensor]:
        model, images, keep = self.module, inputs["x"], inputs["keep"]
        with compat.diffusers.lora_scaled(model, get_forward_context().lora_scale):
            time = model.t_embedder(inputs["t"] * model.t_scale).type_as(images[0])
            image = self._image_tokens(torch.stack(images), inputs["image_table"], time)
            text = self._text_tokens(inputs["cap_feats"], inputs["is_filler"], keep, inputs["text_table"])
            tokens = torch.cat([image, text], 1)
            table = torch.cat([inputs["image_table"], inputs["text_table"]], 1)
            mask = None if keep is None else F.pad(keep, (image.shape[1], 0), value=True)
            for block in model.layers:
                tokens = block(tokens, mask, table, time)
            patches = model.all_final_layer[_PATCH_KEY](tokens[:, : image.shape[1]], time)
        return model.unpatchify(list(patches), [image.shape[1:] for image in images], _PATCH_SIZE, 1)

    def _image_tokens(self, images: Tensor, table: Tensor, time: Tensor) -> Tensor:
        model = self.module
        squares = images.unflatten(4, (-1, _PATCH_SIZE)).unflatten(3, (-1, _PATCH_SIZE))  # [B, C, F, H, 2, W, 2]
        patches = squares.permute(0, 2, 3, 5, 4, 6, 1).flatten(4).flatten(1, 3)
        tokens = model.all_x_embedder[_PATCH_KEY](patches)
        if missing := table.shape[1] - tokens.shape[1]:
            tokens = torch.cat([tokens, model.x_pad_token.expand(len(tokens), missing, -1)], 1)
        for block in model.noise_refiner:
            tokens = block(tokens, None, table, time)
        return tokens

    def _text_tokens(self, prompts: Tensor, is_filler: Tensor, keep: Tensor | None, table: Tensor) -> Tensor:
        model = self.module
        tokens = torch.where(is_filler[..., None], model.cap_pad_token, model.cap_embedder(prompts))
        for block in model.context_refiner:
            tokens = block(tokens, keep, table)
        return tokens

    def finish(self, result: list[Tensor], inputs: Mapping[str, Any]) -> object:
        from diffusers.models.modeling_outputs import Transformer2DModelOutput

        return Transformer2DModelOutput(sample=result) if inputs.get("return_dict", True) else (result,)


class ZImagePromptEncoder(PromptEncoder):
    """Runs Qwen3 on a prompt's own tokens. The pipeline reads those of the last hidden states but one."""

    answers_on_host = True
    plan_reads_values = True

    @property
    def text(self) -> nn.Module:
        return self.module

    def plan(self, inputs: Mapping[str, Tensor], padded: bool) -> Plan:
        length = self.real_length(inputs["attention_mask"])
        token_ids = with_length(inputs["input_ids"], padded_length(length, _TEXT_LENGTHS) if padded else length)
        return Plan(inputs={"input_ids": token_ids, "attention_mask": None})

    def run(self, forward: Callable[..., Any], inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        output = forward(inputs["input_ids"], {"full_attention": None}, output_hidden_states=True, use_cache=False)
        return output.hidden_states[-2:]

    def finish(self, result: tuple[Tensor, ...], inputs: Mapping[str, Tensor]) -> BaseModelOutput:
        length = inputs["input_ids"].shape[1]
        return BaseModelOutput(hidden_states=tuple(_stacked(list(states), length) for states in result))


FAMILY = Family(
    names=("Z-Image",),
    rules={"ZImageTransformer2DModel": Rule(forward, attention=False, avoids_wide_types=True)},
    processors={"ZSingleStreamAttnProcessor": attention},
    shards={"ZImageTransformerBlock": (attention_shard("attention"), Shard(("w1", "w3"), ("w2",), at="feed_forward"))},
    denoisers={"ZImageTransformer2DModel": ZImage},
    text_encoders={"Qwen3Model": ZImagePromptEncoder},
    pipelines={
        "ZImage": PipelineSpec(
            classes=image_classes("ZImage"),
            follows_source=True,
            templates_prompts=True,
            own_defaults=True,
            cuts_prompts=True,
        )
    },
)
