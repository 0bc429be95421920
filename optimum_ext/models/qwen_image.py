"""Qwen-Image: joint attention over a text of any length, with rotary tables that stock holds as complex numbers."""

import functools
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from .. import backends, compat
from ..errors import Fallback
from ..forward_context import precomputed_for
from ..patches import is_patched
from ..patches.record import stock
from ..patches.rule import Rule
from .base import Denoiser, Family, PipelineSpec, attention_processors
from .base.attention_processors import attention_shard, feed_forward_shard
from .base.denoiser import ENCODING_PROMPT, Plan
from .base.family import image_classes

if TYPE_CHECKING:
    from diffusers.models.attention_processor import Attention
    from diffusers.models.transformers.transformer_qwenimage import QwenEmbedRope

_TEXT_LENGTHS = (128, 512, 1024)  # in the denoiser, where every step pays for padding
_PROMPT_LENGTHS = (256, 1088)  # in the text encoder; the longest holds 1,024 tokens and the pipeline's template


@torch.compiler.assume_constant_result
def masks_text() -> bool:
    """Say whether stock obeys the text's mask. diffusers 0.35 and 0.36 take one, and ignore it."""
    module = importlib.import_module("diffusers.models.transformers.transformer_qwenimage")
    return hasattr(module, "compute_text_seq_len_from_mask")


def _padded_length(length: int, choices: tuple[int, ...]) -> int:
    return next((choice for choice in choices if choice >= length), length)


def _as_real(table: Tensor) -> Tensor:
    """Turn a complex table into [L, D], with cosines and sines in turn. Context parallelism needs two axes."""
    return torch.view_as_real(table).flatten(1) if table.is_complex() else table


def attention(
    self: "Attention",
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    encoder_hidden_states_mask: Tensor | None = None,
    image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    joint_mask: Tensor | None = None,
    **kwargs: object,
) -> tuple[Tensor, Tensor]:
    """Compute joint attention. `joint_mask` comes from `QwenImage.plan`."""
    q, k, v = attention_processors.joined(
        attention_processors.text_heads(self, encoder_hidden_states),
        attention_processors.image_heads(self, hidden_states),
    )
    if image_rotary_emb is not None:
        image_table, text_table = map(_as_real, image_rotary_emb)
        cos, sin = torch.cat([text_table, image_table]).unflatten(1, (-1, 2)).unbind(-1)
        q, k = attention_processors.rotate_pairs(q, cos, sin), attention_processors.rotate_pairs(k, cos, sin)
    mask = attention_mask if joint_mask is None else joint_mask
    if mask is None and encoder_hidden_states_mask is not None and masks_text():
        mask = F.pad(encoder_hidden_states_mask.bool(), (0, hidden_states.shape[1]), value=True)
    output = attention_processors.attend_to_all(self, q, k, v, mask)
    return attention_processors.project_both_out(self, output, encoder_hidden_states.shape[1])


def rotary_tables(self: "QwenEmbedRope", *args: object, device: torch.device, **kwargs: object) -> tuple[Tensor, ...]:
    """Return the plan's tables, or else stock's, as real numbers on a device that has no complex ones."""
    if planned := precomputed_for(self):
        return planned
    if backends.of(device).device.has_float64_and_complex:
        return stock(self, "forward")(*args, device=device, **kwargs)
    tables = stock(self, "forward")(*args, device=torch.device("cpu"), **kwargs)
    return tuple(_as_real(table).to(device) for table in tables)


class QwenImage(Denoiser):
    batches_guidance = False
    plan_reads_prompt = True

    @property
    def rotary(self) -> nn.Module:
        return self.module.pos_embed

    def plan_sources(self, inputs: Mapping[str, Tensor]) -> tuple[object, ...]:
        names = ("encoder_hidden_states", "encoder_hidden_states_mask", "img_shapes", "attention_kwargs")
        return *map(inputs.get, names), inputs["hidden_states"].shape

    def plan(self, inputs: Mapping[str, Any], padded: bool) -> Plan:
        """Pad the text, and make the rotary tables and one mask over text and image."""
        attentions = [block.attn for block in self.module.transformer_blocks]
        if not all(is_patched(layer) and not attention_processors.fallback_reason(layer) for layer in attentions):
            raise Fallback("it has an attention processor that needs stock's own mask and rotary tables")
        text, mask = inputs["encoder_hidden_states"], inputs.get("encoder_hidden_states_mask")
        parallel = compat.diffusers.context_parallel(self.module)
        ranks = parallel.ulysses_degree if parallel else 1
        length = text.shape[1]
        padded_length = _padded_length(length, _TEXT_LENGTHS) if padded else length
        padded_length = math.ceil(padded_length / ranks) * ranks
        changes: dict[str, object] = {"encoder_hidden_states_mask": None}
        if padded or padded_length > length:
            changes["encoder_hidden_states"] = F.pad(text.cpu(), (0, 0, 0, padded_length - length))

        keep = torch.ones(len(text), length, dtype=torch.bool)
        if mask is not None and masks_text():
            keep = mask.cpu().bool()
        keep = F.pad(keep, (0, padded_length - length))
        if padded or not keep.all():  # each rank's share of the text is followed by its share of the image
            image_share = inputs["hidden_states"].shape[1] // ranks
            joint_mask = F.pad(keep.unflatten(1, (ranks, -1)), (0, image_share), value=True).flatten(1)
            changes["attention_kwargs"] = {**(inputs.get("attention_kwargs") or {}), "joint_mask": joint_mask}

        if "txt_seq_lens" in inputs:
            changes["txt_seq_lens"] = None
        return Plan(self._tables(inputs.get("img_shapes"), padded_length), changes)

    def _tables(self, image_shapes: Sequence[object] | None, text_length: int) -> tuple[Tensor, ...]:
        """Compute stock's rotary tables on the host, as real numbers."""
        on_host = functools.partial(stock(self.rotary, "forward"), image_shapes, device=torch.device("cpu"))
        if compat.accepts(self.rotary.forward, "max_txt_seq_len"):
            tables = on_host(max_txt_seq_len=text_length)
        else:
            tables = on_host(txt_seq_lens=[text_length])
        return tuple(map(_as_real, tables))


class QwenPromptEncoder(Denoiser):
    """Runs Qwen2.5-VL for its last hidden state. Being causal, it needs no mask for padding on the right."""

    answers_on_host = True
    plan_reads_prompt = True

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.module.model.language_model.layers)

    def takes(self, inputs: Mapping[str, object]) -> bool:
        return ENCODING_PROMPT.get() and inputs.keys() == {"input_ids", "attention_mask", "output_hidden_states"}

    def plan_sources(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return inputs["input_ids"], inputs["attention_mask"]

    def plan(self, inputs: Mapping[str, Tensor], padded: bool) -> Plan:
        token_ids, mask = self.plan_sources(inputs)
        text = self.module.model.language_model
        is_left_padded = (mask.diff() > 0).any()
        all_patched = all(is_patched(layer.self_attn) for layer in text.layers)
        if is_left_padded or text.has_sliding_layers or not all_patched:
            raise Fallback("its prompts are padded on the left, or its attention is not plainly causal")
        length = token_ids.shape[1]
        padding = _padded_length(length, _PROMPT_LENGTHS) - length if padded else 0
        return Plan(inputs={"input_ids": F.pad(token_ids, (0, padding)), "attention_mask": None})

    def run(self, forward: Callable[..., object], inputs: Mapping[str, Tensor]) -> Tensor:
        text = self.module.model.language_model
        return text(inputs["input_ids"], {"full_attention": None}, use_cache=False).last_hidden_state

    def finish(self, result: Tensor, inputs: Mapping[str, Tensor]) -> BaseModelOutput:
        return BaseModelOutput(hidden_states=(result[:, : inputs["input_ids"].shape[1]],))


ROTARY = Rule(rotary_tables, attention=False)

FAMILY = Family(
    names=("Qwen-Image", "Qwen-Image-Edit"),
    rules={"QwenEmbedRope": ROTARY, "QwenEmbedLayer3DRope": ROTARY},
    processors={"QwenDoubleStreamAttnProcessor2_0": attention},
    shards={
        "QwenImageTransformerBlock": (
            attention_shard("attn"),
            feed_forward_shard("img_mlp"),
            feed_forward_shard("txt_mlp"),
        )
    },
    denoisers={"QwenImageTransformer2DModel": QwenImage},
    text_encoders={"Qwen2_5_VLForConditionalGeneration": QwenPromptEncoder},
    pipelines={
        "QwenImage": PipelineSpec(
            image_classes("QwenImage"),
            {"Text2Image": "QwenImageControlNetPipeline", "Inpainting": "QwenImageControlNetInpaintPipeline"},
            templates_prompts=True,
            cuts_prompts=True,
        ),
        "QwenImageEdit": PipelineSpec(
            {"Image2Image": "QwenImageEditPipeline", "Inpainting": "QwenImageEditInpaintPipeline"},
            edits=True,
            takes_batches=False,
            follows_source=True,
            templates_prompts=True,
            own_defaults=True,
            cuts_prompts=True,
        ),
        "QwenImageEditPlus": PipelineSpec(
            {"Image2Image": "QwenImageEditPlusPipeline"},
            edits=True,
            joins_sources=True,
            takes_batches=False,
            follows_source=True,
            templates_prompts=True,
            own_defaults=True,
            cuts_prompts=True,
        ),
    },
)
