"""One row a family. The parity, generation, sharding, FP8 and command tests all run over this table."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import checkpoints
import ocr_processors
import torch
import transformers
import vlms

from optimum_ext.testing import cases, samples
from optimum_ext.testing.cases import unet_inputs
from optimum_ext.testing.samples import experts, ocr

TEXT_MASK = torch.tensor(cases.TEXT_MASK)


def text_inputs(side):
    ids = torch.randint(3, 100, (3, 11), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(11) < torch.tensor([[11], [7], [4]] if side != "none" else [[11]] * 3)
    return {"input_ids": ids, "attention_mask": (mask.flip(1) if side == "left" else mask).long()}


def decoder_case(model, side="left"):
    inputs = text_inputs(side)
    return model, inputs, lambda out: out.logits.cpu()[inputs["attention_mask"].bool()]


def dual_encoder_case(model, side="right"):
    inputs = {**text_inputs(side), "pixel_values": torch.randn(2, 3, 16, 16)}

    def pick(out):
        text = out.text_model_output.last_hidden_state.cpu()[inputs["attention_mask"].bool()]
        return torch.cat([text.flatten(), out.image_embeds.cpu().flatten()])

    return model, inputs, pick


def siglip2_case(model):
    """Two images of other shapes, of which the second leaves some patches empty."""
    model, inputs, pick = dual_encoder_case(model)
    inputs |= {"pixel_values": torch.randn(2, 12, 48), "spatial_shapes": torch.tensor([[2, 6], [3, 3]])}
    return model, {**inputs, "pixel_attention_mask": (torch.arange(12) < torch.tensor([[12], [9]])).int()}, pick


def vlm_case(model, prompts=samples.vlm_inputs):
    inputs = prompts(model, [(5, [(17, 45)]), (9, [(45, 12)]), (4, [(33, 32)])])
    inputs.pop("labels", None)
    return model, inputs, lambda out: out.logits.cpu()[inputs["attention_mask"].bool()]


def denoiser_case(model, make_inputs, **more):
    return model, {**make_inputs(), **more}, lambda out: torch.stack(list(out.sample)).cpu()


@dataclass(frozen=True)
class Row:
    kind: str
    build: Callable  # a small model with random weights
    to_case: Callable  # from that to (model, inputs, the part of its output to compare)
    processor: Callable | None = None  # of its real class, for the commands
    pipelines: tuple[str, ...] = ()  # in `checkpoints`
    fuses: bool = True
    prompts: Callable = samples.vlm_inputs  # from the model and rows of (text length, image sizes) to inputs

    def case(self):
        torch.manual_seed(0)
        return self.to_case(self.build())

    def save(self, folder):
        self.build().save_pretrained(folder)
        self.processor().save_pretrained(folder)
        return folder


def decoder(name, **changes):
    return Row("decoder", functools.partial(samples.decoder, name, **changes), decoder_case)


def processed(build, processor, mark="<image>"):
    """A vision-language model whose inputs come from its processor."""
    prompts = functools.partial(vlms.inputs, processor, mark)
    return Row("vlm", build, functools.partial(vlm_case, prompts=prompts), processor, prompts=prompts)


def qwen(build, processor="Qwen3VLProcessor"):
    return processed(build, functools.partial(vlms.qwen_processor, processor), "<start><image><end>")


def vlm(name, processor=None):
    return Row("vlm", functools.partial(samples.vlm, name), vlm_case, processor)


def dual_encoder(name, to_case=dual_encoder_case):
    return Row("dual encoder", functools.partial(samples.clip, name), to_case)


def denoiser(build, inputs, pipelines):
    return Row("denoiser", build, functools.partial(denoiser_case, make_inputs=inputs), None, pipelines)


FAMILIES = {
    "clip": dual_encoder("clip"),
    "siglip": dual_encoder("siglip"),
    "siglip2": dual_encoder("siglip2", siglip2_case),
    "llama": decoder("llama"),
    "mistral": decoder("mistral"),
    "qwen2": decoder("qwen2"),
    "qwen3": decoder("qwen3"),
    "mixtral": Row("decoder", experts.mixtral, decoder_case),
    "qwen3_moe": Row("decoder", experts.qwen3_moe, decoder_case),
    "gemma": decoder("gemma"),
    "gemma2": Row("decoder", samples.gemma2, decoder_case, fuses=False),
    "gemma3_text": decoder("gemma3_text", **samples.GEMMA3, final_logit_softcapping=3.0),
    "llava": vlm("llava", checkpoints.llava_processor),
    "llava_next": vlm("llava_next", checkpoints.llava_next_processor),
    "llava_onevision": vlm("llava_onevision", vlms.onevision_processor),
    "idefics3": vlm("idefics3", checkpoints.idefics3_processor),
    "smolvlm": vlm("smolvlm", vlms.smolvlm_processor),
    "qwen2_vl": qwen(functools.partial(samples.qwen_vl, "qwen2_vl"), "Qwen2VLProcessor"),
    "qwen2_5_vl": qwen(functools.partial(samples.qwen_vl, "qwen2_5_vl"), "Qwen2_5_VLProcessor"),
    "qwen3_vl": qwen(functools.partial(samples.qwen_vl, "qwen3_vl")),
    "qwen3_vl_moe": qwen(experts.qwen3_vl_moe),
    "qwen3_5": processed(samples.qwen3_5, vlms.qwen3_5_processor, "<start><image><end>"),
    "qwen3_5_moe": processed(experts.qwen3_5_moe, vlms.qwen3_5_processor, "<start><image><end>"),
    "gemma3": processed(samples.gemma3, vlms.gemma3_processor, "<start>"),
    "gemma4": processed(samples.gemma4, vlms.gemma4_processor),
    "gemma4_moe": processed(experts.gemma4_moe, vlms.gemma4_processor),
    "paligemma": processed(samples.paligemma, vlms.paligemma_processor),
    "internvl": processed(samples.internvl, vlms.internvl_processor),
    "mistral3": processed(samples.mistral3, vlms.mistral3_processor),
    "ministral3": processed(ocr.ministral3, vlms.mistral3_processor),
    "lighton_ocr": processed(ocr.lighton_ocr, ocr_processors.lighton),
    "glm_ocr": processed(ocr.glm_ocr, ocr_processors.glm, ocr_processors.MARK),
    "paddleocr_vl": processed(ocr.paddleocr_vl, ocr_processors.paddle, ocr_processors.MARK),
    "unet": denoiser(samples.unet, unet_inputs, ("sd", "sdxl")),
    "sana": denoiser(samples.sana, cases.sana_inputs, ("sana",)),
    "flux": denoiser(samples.flux, cases.flux_inputs, ("flux",)),
    "flux2": denoiser(samples.flux2, cases.flux2_inputs, ()),
    "z_image": denoiser(samples.z_image, cases.z_image_inputs, ("z_image",)),
    "sd3": denoiser(samples.sd3, cases.sd3_inputs, ("sd3",)),
    "qwen_image": denoiser(samples.qwen_image, cases.qwen_image_inputs, ("qwen_image",)),
    "wan": denoiser(samples.wan, cases.wan_inputs, ("wan", "wan_two_experts", "wan_5b")),
}


def is_installed(name):
    if vlms.OLD and name in ("mixtral", "qwen3_moe", "qwen3_vl_moe"):  # which lays their experts out in other ways
        return False
    if FAMILIES[name].kind == "denoiser":
        return cases.CASES[name].is_installed
    return name.replace("gemma4_moe", "gemma4") in transformers.CONFIG_MAPPING


ABSENT = [name for name in FAMILIES if not is_installed(name)]
FAMILIES = {name: row for name, row in FAMILIES.items() if name not in ABSENT}
VLMS = [name for name, row in FAMILIES.items() if row.kind == "vlm"]
GENERATING = [name for name, row in FAMILIES.items() if row.kind in ("vlm", "decoder")]
PIPELINES = [pipeline for row in FAMILIES.values() for pipeline in row.pipelines]


def prompts(name, model, rows, seed=0):
    """Inputs for rows of (text length, image sizes), without the images for a bare decoder."""
    return FAMILIES[name].prompts(model, [(length, sizes * (name in VLMS)) for length, sizes in rows], seed)
