"""Qwen-Image: joint attention over a text of any length, with rotary tables that stock holds as complex numbers."""

import functools
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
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
from .base import Denoiser, Family, PipelineSpec, Tile, attention_processors, prompt
from .base.attention_processors import as_real, attention_shard, feed_forward_shard
from .base.denoiser import Plan
from .base.prompt_encoder import PromptEncoder, padded_length, with_length
from .qwen2_5_vl import Qwen25Vl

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
        image_table, text_table = map(as_real, image_rotary_emb)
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
    return tuple(as_real(table).to(device) for table in tables)


def _is_source(shapes: Sequence[Sequence[int]]) -> Tensor:
    """Mark the tokens of one row's source images, which follow those of its result."""
    sizes = [math.prod(shape) for shape in shapes]
    return (torch.arange(sum(sizes)) >= sizes[0]).int()


class _AlreadyUploaded(torch.overrides.TorchFunctionMode):
    """Stands in for the one list that stock's `forward` uploads, which a CUDA graph could not capture."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.tensor = tensor

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if function is torch.tensor and kwargs and kwargs.get("dtype") is self.tensor.dtype:
            return self.tensor
        return function(*args, **(kwargs or {}))


class QwenImage(Denoiser):
    batches_guidance = False
    step_caches = ("first_block", "mag")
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
        full_length = padded_length(length, _TEXT_LENGTHS) if padded else length
        full_length = math.ceil(full_length / ranks) * ranks
        changes: dict[str, object] = {"encoder_hidden_states_mask": None}
        if padded or full_length > length:
            changes["encoder_hidden_states"] = F.pad(text.cpu(), (0, 0, 0, full_length - length))

        keep = torch.ones(len(text), length, dtype=torch.bool)
        if mask is not None and masks_text():
            keep = mask.cpu().bool()
        keep = F.pad(keep, (0, full_length - length))
        if padded or not keep.all():  # each rank's share of the text is followed by its share of the image
            image_share = inputs["hidden_states"].shape[1] // ranks
            joint_mask = F.pad(keep.unflatten(1, (ranks, -1)), (0, image_share), value=True).flatten(1)
            changes["attention_kwargs"] = {**(inputs.get("attention_kwargs") or {}), "joint_mask": joint_mask}

        if "txt_seq_lens" in inputs:
            changes["txt_seq_lens"] = None
        if getattr(self.module, "zero_cond_t", False):
            changes["is_source"] = torch.stack(list(map(_is_source, inputs["img_shapes"])))
        return Plan(self._tables(inputs.get("img_shapes"), full_length), changes)

    def run(self, forward: Callable[..., object], inputs: Mapping[str, Any]) -> object:
        given = dict(inputs)
        if (is_source := given.pop("is_source", None)) is None:
            return forward(**given)
        with _AlreadyUploaded(is_source):
            return forward(**given)

    def _tables(self, image_shapes: Sequence[object] | None, text_length: int) -> tuple[Tensor, ...]:
        """Compute stock's rotary tables on the host, as real numbers."""
        on_host = functools.partial(stock(self.rotary, "forward"), image_shapes, device=torch.device("cpu"))
        if compat.accepts(self.rotary.forward, "max_txt_seq_len"):
            tables = on_host(max_txt_seq_len=text_length)
        else:
            tables = on_host(txt_seq_lens=[text_length])
        return tuple(map(as_real, tables))


class QwenPromptEncoder(PromptEncoder):
    """Runs Qwen2.5-VL for its last hidden state. An editing pipeline shows it the source images too."""

    input_names = {*PromptEncoder.input_names, *Qwen25Vl.input_names}
    answers_on_host = True
    plan_reads_values = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.vision = Qwen25Vl(self.module.model)

    @property
    def text(self) -> nn.Module:
        return self.vision.text

    @property
    def tower_layers(self) -> list[nn.Module]:
        return self.vision.layers

    def plan(self, inputs: Mapping[str, Any], padded: bool) -> Plan:
        length = self.real_length(inputs["attention_mask"])
        length = padded_length(length, _PROMPT_LENGTHS) if padded else length
        changes = dict.fromkeys(inputs, None) | {"input_ids": with_length(inputs["input_ids"], length)}
        if inputs.get("pixel_values") is not None:
            changes |= self._plan_images(inputs, length, padded)
        return Plan(inputs=changes)

    def _plan_images(self, inputs: Mapping[str, Any], length: int, padded: bool) -> dict[str, Any]:
        """Make the tower's inputs, each token's rotary positions, and its row among the features or else -1."""
        prompts = prompt.split(inputs["input_ids"], inputs["attention_mask"], inputs, self.vision)
        feature_rows = torch.full((len(prompts), length), -1)
        positions = torch.empty(3, len(prompts), length, dtype=torch.long)
        tiles: list[Tile] = []
        for row, one in enumerate(prompts):
            positions[:, row] = torch.from_numpy(one.positions_at(np.arange(length)))
            for image, token_index in zip(one.images, one.image_token_indices, strict=True):
                feature_rows[row, token_index] = sum(tile.tokens for tile in tiles) + image.index[:, 0]
                (tile,) = image.tiles
                tiles.append(self.vision.padded(tile, padded_length(tile.tokens)) if padded else tile)
        tile_inputs = [{name: part[None] for name, part in tile.inputs.items()} for tile in tiles]
        return {"tiles": tile_inputs, "feature_rows": feature_rows, "positions": positions}

    def run(self, forward: Callable[..., object], inputs: Mapping[str, Any]) -> Tensor:
        embeddings = self.vision.text.get_input_embeddings()(inputs["input_ids"])
        if "tiles" in inputs:
            features = torch.cat([self.vision.encode(**tile)[0] for tile in inputs["tiles"]])
            rows = inputs["feature_rows"]
            embeddings = torch.where(rows[..., None] < 0, embeddings, F.embedding(rows.clamp(min=0), features))
        no_mask, positions = {"full_attention": None}, inputs.get("positions")
        return self.text(None, no_mask, positions, inputs_embeds=embeddings, use_cache=False).last_hidden_state

    def finish(self, result: Tensor, inputs: Mapping[str, Tensor]) -> BaseModelOutput:
        return BaseModelOutput(hidden_states=(with_length(result.mT, inputs["input_ids"].shape[1]).mT,))


ROTARY = Rule(rotary_tables, attention=False, avoids_wide_types=True)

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
        "QwenImage": PipelineSpec(templates_prompts=True, cuts_prompts=True),
        "QwenImageEdit": PipelineSpec(
            classes={"Image2Image": "QwenImageEditPipeline", "Inpainting": "QwenImageEditInpaintPipeline"},
            edits=True,
            takes_batches=False,
            follows_source=True,
            templates_prompts=True,
            own_defaults=True,
            cuts_prompts=True,
        ),
        "QwenImageEditPlus": PipelineSpec(
            classes={"Image2Image": "QwenImageEditPlusPipeline"},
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
