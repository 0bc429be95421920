"""One sample model and its inputs for each family. The self-check compares the fast path with stock on these."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import diffusers
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..compat import accepts
from . import samples
from .samples import IMAGE_END, IMAGE_START, IMAGE_TOKEN, TILE, experts, ocr

TEXT_MASK = [[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]]
MakeInputs = Callable[[], Mapping[str, object]]


class Job(enum.Enum):
    """What the fast path does with a model."""

    GENERATE = enum.auto()
    EMBED = enum.auto()  # runs a dual encoder's towers
    DENOISE = enum.auto()  # runs it in one piece, as it does a pipeline's text encoders too
    AUTOENCODE = enum.auto()  # runs a causal VAE's halves on chunks of frames


@dataclass(frozen=True)
class Case:
    classes: tuple[str, ...]  # the library's classes that it vouches for
    job: Job
    build: Callable[[], PreTrainedModel]
    make_inputs: Callable[[PreTrainedModel], Mapping[str, object]]  # takes the model
    is_installed: bool = True


def _prompt(*image: int) -> dict[str, Tensor]:
    """Make one row of text, with an image's tokens inside it."""
    ids = torch.tensor([[11, 12, *image, 13, 14, 15, 16, 17]])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _text_inputs(model: PreTrainedModel) -> dict[str, Tensor]:
    return {"input_ids": torch.randint(3, IMAGE_TOKEN, (2, 5)), "attention_mask": torch.tensor(TEXT_MASK)}


def _dual_encoder_inputs(model: PreTrainedModel) -> dict[str, Tensor]:
    if model.config.model_type != "siglip2":
        return {**_text_inputs(model), "pixel_values": torch.randn(2, 3, TILE, TILE)}
    return {
        **_text_inputs(model),
        "pixel_values": torch.randn(2, 12, 48),
        "spatial_shapes": torch.tensor([[2, 6], [3, 3]]),
        "pixel_attention_mask": (torch.arange(12) < torch.tensor([[12], [9]])).int(),
    }


def _qwen_vl_inputs(model: PreTrainedModel) -> dict[str, Tensor]:
    inputs = _prompt(IMAGE_START, *[IMAGE_TOKEN] * 8, IMAGE_END)
    if accepts(model.forward, "mm_token_type_ids"):
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE_TOKEN).int()
    return {**inputs, "pixel_values": torch.randn(32, 24), "image_grid_thw": torch.tensor([[1, 4, 8]])}


def _paddleocr_inputs(model: PreTrainedModel) -> dict[str, Tensor]:
    return {**_qwen_vl_inputs(model), "pixel_values": torch.randn(32, 3, 2, 2)}


def _internvl_inputs(model: PreTrainedModel) -> dict[str, Tensor]:
    return {**_prompt(*[IMAGE_TOKEN] * 4), "pixel_values": torch.randn(1, 3, TILE, TILE)}


def _gemma3_inputs(model: PreTrainedModel) -> dict[str, Tensor]:
    inputs = _prompt(IMAGE_START, *[IMAGE_TOKEN] * 4, IMAGE_END)
    token_type_ids = (inputs["input_ids"] == IMAGE_TOKEN).long()
    return {**inputs, "pixel_values": torch.randn(1, 3, TILE, TILE), "token_type_ids": token_type_ids}


def _gemma4_inputs(model: PreTrainedModel) -> dict[str, Tensor]:
    """Make an image of 4 by 8 patches, which are padded to 36."""
    inputs = _prompt(IMAGE_START, *[IMAGE_TOKEN] * 8, IMAGE_END)
    positions = torch.cat([torch.cartesian_prod(torch.arange(4), torch.arange(8)).flip(1), torch.full((4, 2), -1)])
    image = {"pixel_values": torch.rand(1, 36, 12), "image_position_ids": positions[None]}
    return {**inputs, **image, "mm_token_type_ids": (inputs["input_ids"] == IMAGE_TOKEN).long()}


def _paligemma_inputs(model: PreTrainedModel) -> dict[str, Tensor]:
    inputs = _prompt(*[IMAGE_TOKEN] * 16)
    token_type_ids = torch.zeros_like(inputs["input_ids"])
    return {**inputs, "pixel_values": torch.randn(1, 3, TILE, TILE), "token_type_ids": token_type_ids}


def _mistral3_inputs(model: PreTrainedModel) -> dict[str, Tensor]:
    image = {"pixel_values": torch.randn(1, 3, 8, 12), "image_sizes": torch.tensor([[8, 12]])}
    return _prompt(*[IMAGE_TOKEN] * 6) | image


def _prompt_encoder_inputs(model: PreTrainedModel) -> dict[str, Tensor | bool]:
    return {**_prompt(), "output_hidden_states": True}


def _padded_encoder_inputs(model: PreTrainedModel) -> dict[str, Tensor | bool]:
    return {**_text_inputs(model), "output_hidden_states": True}


def _image_prompt_encoder_inputs(model: PreTrainedModel) -> dict[str, Tensor | bool]:
    return {**_qwen_vl_inputs(model), "output_hidden_states": True}


def unet_inputs() -> dict[str, Tensor]:
    return {
        "sample": torch.randn(2, 4, 10, 6),
        "timestep": torch.tensor(7),
        "encoder_hidden_states": torch.randn(2, 5, 48),
    }


def _controlnet_inputs() -> dict[str, Tensor]:
    return {**unet_inputs(), "controlnet_cond": torch.randn(2, 3, 20, 12)}


def sana_inputs() -> dict[str, Tensor]:
    return {
        "hidden_states": torch.randn(2, 4, 4, 6),
        "encoder_hidden_states": torch.randn(2, 5, 48),
        "encoder_attention_mask": torch.tensor(TEXT_MASK),
        "timestep": torch.tensor([3.0, 700.0]),
    }


def flux_inputs() -> dict[str, Tensor]:
    return {
        "hidden_states": torch.randn(2, 6, 16),
        "encoder_hidden_states": torch.randn(2, 5, 32),
        "pooled_projections": torch.randn(2, 48),
        "timestep": torch.tensor([0.25, 0.5]),
        "img_ids": torch.arange(18.0).view(6, 3),
        "txt_ids": torch.zeros(5, 3),
    }


def flux2_inputs() -> dict[str, Tensor]:
    return {
        "hidden_states": torch.randn(2, 6, 16),
        "encoder_hidden_states": torch.randn(2, 5, 3 * 48),
        "timestep": torch.tensor([0.25, 0.5]),
        "guidance": torch.tensor([0.004, 0.002]),
        "img_ids": torch.arange(24).view(1, 6, 4).repeat(2, 1, 1),
        "txt_ids": torch.arange(20).view(1, 5, 4).repeat(2, 1, 1),
    }


def z_image_inputs() -> dict[str, object]:
    return {
        "x": list(torch.randn(2, 4, 1, 4, 6)),
        "t": torch.tensor([0.25, 0.5]),
        "cap_feats": [torch.randn(5, 48), torch.randn(40, 48)],
    }


def sd3_inputs() -> dict[str, Tensor]:
    return {
        "hidden_states": torch.randn(2, 4, 4, 6),
        "encoder_hidden_states": torch.randn(2, 5, 56),
        "pooled_projections": torch.randn(2, 48),
        "timestep": torch.tensor([3.0, 700.0]),
    }


def qwen_image_inputs() -> dict[str, object]:
    from diffusers.models.transformers.transformer_qwenimage import QwenEmbedRope

    inputs: dict[str, object] = {
        "hidden_states": torch.randn(2, 6, 16),
        "encoder_hidden_states": torch.randn(2, 5, 48),
        "encoder_hidden_states_mask": torch.tensor(TEXT_MASK),
        "timestep": torch.tensor([0.25, 0.5]),
        "img_shapes": [[(1, 2, 3)]] * 2,
    }
    if not accepts(QwenEmbedRope.forward, "max_txt_seq_len"):
        inputs["txt_seq_lens"] = [sum(row) for row in TEXT_MASK]
    return inputs


def wan_inputs() -> dict[str, Tensor]:
    return {
        "hidden_states": torch.randn(2, 4, 2, 4, 6),
        "encoder_hidden_states": torch.randn(2, 5, 32),
        "timestep": torch.tensor([3, 700]),
    }


def _dual_encoder(name: str) -> Case:
    classes = tuple(f"{name}{side}{ending}" for side in ("Text", "Vision") for ending in ("Model", "Transformer"))
    return Case(classes, Job.EMBED, partial(samples.clip, name.lower()), _dual_encoder_inputs)


def _decoder(name: str, build: Callable[[], PreTrainedModel]) -> Case:
    return Case((name,), Job.GENERATE, build, lambda model: _prompt())


def _vlm(name: str, family: str, image_size: tuple[int, int]) -> Case:
    make_inputs = partial(samples.vlm_inputs, rows=[(5, [image_size])])
    return Case((name,), Job.GENERATE, partial(samples.vlm, family), make_inputs)


def _qwen_vl(name: str, family: str) -> Case:
    return Case((f"{name}Model", f"{name}TextModel"), Job.GENERATE, partial(samples.qwen_vl, family), _qwen_vl_inputs)


def _denoiser(name: str, build: Callable[[], PreTrainedModel], make_inputs: MakeInputs) -> Case:
    return Case((name,), Job.DENOISE, build, lambda model: make_inputs())


def _video_vae(family: str) -> Case:
    classes = (f"{family}Encoder3d", f"{family}Decoder3d")
    build = partial(samples.video_vae, family)
    return Case(classes, Job.AUTOENCODE, build, lambda model: {"sample": torch.randn(1, 3, 5, 4, 6)})


def _newer_denoiser(name: str, build: Callable[[], PreTrainedModel], make_inputs: MakeInputs) -> Case:
    """Describe one that the oldest diffusers lacks. `dir` tells without importing it."""
    return replace(_denoiser(name, build, make_inputs), is_installed=name in dir(diffusers))


_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}

CASES = {
    "clip": _dual_encoder("CLIP"),
    "siglip": _dual_encoder("Siglip"),
    "siglip2": _dual_encoder("Siglip2"),
    "llama": _decoder("LlamaModel", partial(samples.decoder, "llama")),
    "mistral": _decoder("MistralModel", partial(samples.decoder, "mistral", sliding_window=4)),
    "qwen2": _decoder("Qwen2Model", partial(samples.decoder, "qwen2", **_QWEN_WINDOW)),
    "qwen3": _decoder("Qwen3Model", partial(samples.decoder, "qwen3", **_QWEN_WINDOW)),
    "mixtral": _decoder("MixtralModel", partial(experts.mixtral, sliding_window=4)),
    "qwen3_moe": _decoder("Qwen3MoeModel", partial(experts.qwen3_moe, use_sliding_window=True, sliding_window=4)),
    "gemma": _decoder("GemmaModel", partial(samples.decoder, "gemma")),
    "gemma2": _decoder("Gemma2Model", samples.gemma2),
    "gemma3_text": _decoder("Gemma3TextModel", partial(samples.decoder, "gemma3_text", **samples.GEMMA3)),
    "llava": _vlm("LlavaModel", "llava", (TILE, TILE)),
    "llava_next": _vlm("LlavaNextModel", "llava_next", (17, 45)),
    "llava_onevision": _vlm("LlavaOnevisionModel", "llava_onevision", (17, 45)),
    "idefics3": _vlm("Idefics3Model", "idefics3", (TILE, 12)),
    "smolvlm": _vlm("SmolVLMModel", "smolvlm", (TILE, 12)),
    "qwen2_vl": _qwen_vl("Qwen2VL", "qwen2_vl"),
    "qwen2_5_vl": _qwen_vl("Qwen2_5_VL", "qwen2_5_vl"),
    "qwen3_vl": _qwen_vl("Qwen3VL", "qwen3_vl"),
    "qwen3_vl_moe": Case(
        ("Qwen3VLMoeModel", "Qwen3VLMoeTextModel"), Job.GENERATE, experts.qwen3_vl_moe, _qwen_vl_inputs
    ),
    "qwen3_5": Case(("Qwen3_5Model", "Qwen3_5TextModel"), Job.GENERATE, samples.qwen3_5, _qwen_vl_inputs),
    "qwen3_5_moe": Case(("Qwen3_5MoeModel", "Qwen3_5MoeTextModel"), Job.GENERATE, experts.qwen3_5_moe, _qwen_vl_inputs),
    "gemma4": Case(("Gemma4Model", "Gemma4TextModel"), Job.GENERATE, samples.gemma4, _gemma4_inputs),
    "gemma4_moe": Case(("Gemma4Model", "Gemma4TextModel"), Job.GENERATE, experts.gemma4_moe, _gemma4_inputs),
    "gemma3": Case(("Gemma3Model",), Job.GENERATE, samples.gemma3, _gemma3_inputs),
    "paligemma": Case(("PaliGemmaModel",), Job.GENERATE, samples.paligemma, _paligemma_inputs),
    "internvl": Case(("InternVLModel",), Job.GENERATE, samples.internvl, _internvl_inputs),
    "mistral3": Case(("Mistral3Model",), Job.GENERATE, samples.mistral3, _mistral3_inputs),
    "ministral3": Case(("Ministral3Model",), Job.GENERATE, ocr.ministral3, _mistral3_inputs),
    "lighton_ocr": Case(("LightOnOcrModel",), Job.GENERATE, ocr.lighton_ocr, _mistral3_inputs),
    "glm_ocr": Case(("GlmOcrModel", "GlmOcrTextModel"), Job.GENERATE, ocr.glm_ocr, _qwen_vl_inputs),
    "paddleocr_vl": Case(("PaddleOCRVLModel", "PaddleOCRTextModel"), Job.GENERATE, ocr.paddleocr_vl, _paddleocr_inputs),
    "t5": Case(("T5EncoderModel",), Job.DENOISE, samples.t5, _text_inputs),
    "umt5": Case(("UMT5EncoderModel",), Job.DENOISE, partial(samples.t5, "umt5"), _text_inputs),
    "qwen_image_text": Case(
        ("Qwen2_5_VLForConditionalGeneration",),
        Job.DENOISE,
        partial(samples.qwen_vl, "qwen2_5_vl"),
        _image_prompt_encoder_inputs,
    ),
    "klein_text": Case(("Qwen3ForCausalLM",), Job.DENOISE, partial(samples.decoder, "qwen3"), _padded_encoder_inputs),
    "flux2_text": Case(("Mistral3ForConditionalGeneration",), Job.DENOISE, samples.mistral3, _padded_encoder_inputs),
    "z_image_text": Case(("Qwen3Model",), Job.DENOISE, lambda: samples.decoder("qwen3").model, _prompt_encoder_inputs),
    "unet": _denoiser("UNet2DConditionModel", samples.unet, unet_inputs),
    "controlnet": _denoiser("ControlNetModel", lambda: samples.controlnet(samples.unet()), _controlnet_inputs),
    "vae_encoder": _denoiser("Encoder", lambda: samples.vae().encoder, lambda: {"sample": torch.randn(1, 3, 8, 12)}),
    "vae_decoder": _denoiser("Decoder", lambda: samples.vae().decoder, lambda: {"sample": torch.randn(1, 4, 4, 6)}),
    "wan_vae": _video_vae("Wan"),
    "qwen_image_vae": _video_vae("QwenImage"),
    "sana": _denoiser("SanaTransformer2DModel", samples.sana, sana_inputs),
    "flux": _denoiser("FluxTransformer2DModel", samples.flux, flux_inputs),
    "flux2": _newer_denoiser("Flux2Transformer2DModel", samples.flux2, flux2_inputs),
    "z_image": _newer_denoiser("ZImageTransformer2DModel", samples.z_image, z_image_inputs),
    "sd3": _denoiser("SD3Transformer2DModel", samples.sd3, sd3_inputs),
    "qwen_image": _denoiser("QwenImageTransformer2DModel", samples.qwen_image, qwen_image_inputs),
    "wan": _denoiser("WanTransformer3DModel", samples.wan, wan_inputs),
}
