"""One row a family. The parity, generation, sharding, FP8 and command tests all run over this table."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import checkpoints
import torch

from optimum_ext.doctor import samples

TEXT_MASK = torch.tensor([[1, 1, 1, 0, 0], [1] * 5])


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


def vlm_case(model):
    inputs = samples.vlm_inputs(model, [(5, [(17, 45)]), (9, [(45, 12)]), (4, [(33, 32)])])
    return model, inputs, lambda out: out.logits.cpu()[inputs["attention_mask"].bool()]


def denoiser_case(model, make_inputs, **more):
    return model, {**make_inputs(), **more}, lambda out: out.sample.cpu()


def unet_inputs():
    return {
        "sample": torch.randn(2, 4, 10, 6),
        "timestep": torch.tensor(7),
        "encoder_hidden_states": torch.randn(2, 5, 48),
    }


def sana_inputs():
    inputs = {"hidden_states": torch.randn(2, 4, 4, 6), "encoder_hidden_states": torch.randn(2, 5, 48)}
    return inputs | {"timestep": torch.tensor([3.0, 700.0]), "encoder_attention_mask": TEXT_MASK}


def flux_inputs():
    inputs = {"hidden_states": torch.randn(2, 6, 16), "encoder_hidden_states": torch.randn(2, 5, 32)}
    inputs |= {"pooled_projections": torch.randn(2, 48), "timestep": torch.tensor([0.25, 0.5])}
    return inputs | {"img_ids": torch.arange(18.0).view(6, 3), "txt_ids": torch.zeros(5, 3)}


@dataclass(frozen=True)
class Row:
    kind: str
    build: Callable  # a small model with random weights
    to_case: Callable  # from that to (model, inputs, the part of its output to compare)
    processor: Callable | None = None  # of its real class, for the commands
    pipelines: tuple[str, ...] = ()  # in `checkpoints`
    shards: bool = True

    def case(self):
        torch.manual_seed(0)
        return self.to_case(self.build())

    def save(self, folder):
        self.build().save_pretrained(folder)
        self.processor().save_pretrained(folder)
        return folder


def decoder(name):
    return Row("decoder", functools.partial(samples.decoder, name), decoder_case)


def vlm(name, processor=None):
    return Row("vlm", functools.partial(samples.vlm, name), vlm_case, processor)


def dual_encoder(name):
    return Row("dual encoder", functools.partial(samples.clip, name), dual_encoder_case)


def denoiser(build, inputs, pipelines, shards=True):
    return Row("denoiser", build, functools.partial(denoiser_case, make_inputs=inputs), None, pipelines, shards)


FAMILIES = {
    "clip": dual_encoder("clip"),
    "siglip": dual_encoder("siglip"),
    "llama": decoder("llama"),
    "mistral": decoder("mistral"),
    "qwen2": decoder("qwen2"),
    "llava": vlm("llava", checkpoints.llava_processor),
    "llava_next": vlm("llava_next", checkpoints.llava_next_processor),
    "llava_onevision": vlm("llava_onevision"),  # its processor needs torchvision, and so does SmolVLM2's
    "idefics3": vlm("idefics3", checkpoints.idefics3_processor),
    "smolvlm": vlm("smolvlm"),
    "unet": denoiser(samples.unet, unet_inputs, ("sd", "sdxl")),
    "sana": denoiser(samples.sana, sana_inputs, ("sana",), shards=False),
    "flux": denoiser(checkpoints.flux_transformer, flux_inputs, ("flux",), shards=False),
}
VLMS = [name for name, row in FAMILIES.items() if row.kind == "vlm"]
GENERATING = [name for name, row in FAMILIES.items() if row.kind in ("vlm", "decoder")]
PIPELINES = [pipeline for row in FAMILIES.values() for pipeline in row.pipelines]


def prompts(name, model, rows, seed=0):
    """`samples.vlm_inputs`, without the images for a bare decoder."""
    return samples.vlm_inputs(model, [(length, sizes * (name in VLMS)) for length, sizes in rows], seed)
