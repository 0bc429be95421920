"""List the workloads, and run some of them. Their modules import torch, so they are loaded only to be run."""

import importlib
import importlib.metadata
import importlib.util
import logging
from typing import TYPE_CHECKING

from ..errors import OptimumExtError
from ..io import files, folders

if TYPE_CHECKING:
    from .harness import BenchConfig, TableRow

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
WORKLOADS = {  # name: the module that holds it
    "answer": "generation",
    "answer-bf16": "generation",
    "decode": "steps",
    "decode-qwen": "steps",
    "decode-bf16": "steps",
    "decode-both": "steps",
    "decode-compiled": "steps",
    "decode-compiled-bf16": "steps",
    "experts": "experts",
    "follow-up": "generation",
    "many": "generation",
    "prompt-lookup": "decoders",
    "serve": "serving",
    "serve-stock": "serving",
    "serve-one": "serving",
    "serve-adapters": "mixed_clients",
    "serve-schema": "mixed_clients",
    "clip": "embedding",
    "siglip": "embedding",
    "qwen-vl": "generation",
    "qwen35": "generation",
    "llava-7b": "generation",
    "mixed-7b": "decoders",
    "sd15": "diffusion",
    "sdxl": "diffusion",
    "flux": "diffusion",
    "sd35": "diffusion",
    "kontext": "diffusion",
    "klein": "diffusion",
    "z-image": "diffusion",
    "first-block-cache": "step_caches",
    "mag-cache": "step_caches",
    "saved-graphs": "diffusion",
    "train": "training",
}
_SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_MODELS = {  # of the workloads that have another
    "decode-qwen": "Qwen2.5-VL-3B's widths, with random weights",
    "experts": "Qwen3-30B-A3B's widths, with random weights",
    "prompt-lookup": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "clip": "CLIP ViT-L/14-336, with random weights",
    "siglip": "google/siglip-base-patch16-224",
    "qwen-vl": "Qwen2.5-VL-3B's widths, with random weights",
    "qwen35": "Qwen3.5-2B's widths, with random weights",
    "llava-7b": "LLaVA-NeXT Mistral-7B, with random weights",
    "mixed-7b": "Mistral-7B, with random weights",
    "sd15": "SD 1.5, with random weights",
    "sdxl": "SDXL, with random weights",
    "flux": "FLUX.1-dev's widths, with random weights",
    "sd35": "SD3.5 Large's widths, with random weights",
    "kontext": "FLUX.1 Kontext's widths, with random weights",
    "klein": "FLUX.2 klein 4B's widths, with random weights",
    "z-image": "Z-Image's widths, with random weights",
    "first-block-cache": "FLUX.1-dev's widths, with random weights",
    "mag-cache": "FLUX.1-dev's widths, with random weights",
    "saved-graphs": "a toy pipeline",
    "train": "SDXL, with random weights",
}
_TAKE_NO_OTHER_MODEL = ("decode-qwen", "experts", "qwen-vl", "qwen35", "llava-7b", "first-block-cache", "mag-cache")
_DIFFUSERS_CLASSES = {"klein": "Flux2KleinPipeline", "z-image": "ZImagePipeline", "mag-cache": "MagCacheConfig"}
_TOO_LARGE_FOR_A_CPU = ("llava-7b", "mixed-7b", "sdxl")


def run(names: list[str], config: "BenchConfig", json_path: str | None) -> "list[TableRow]":
    """Run the named workloads, or else all that suit the device. The JSON file is rewritten after each."""
    from . import harness

    if config.model and (fixed := [name for name in names if name in _TAKE_NO_OTHER_MODEL]):
        raise OptimumExtError(f"{', '.join(fixed)} cannot time your own model. Use answer, decode or flux for that.")
    if absent := sorted(_not_in_diffusers() & set(names)):
        raise OptimumExtError(f"The installed diffusers is too old for {', '.join(absent)}.")
    versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "diffusers")}
    device = f"{config.device} ({config.backend.device.card_name()}), {str(config.dtype).removeprefix('torch.')}"
    logger.info("%s; %s\n", device, ", ".join(f"{name} {version}" for name, version in versions.items()))
    if json_path:
        folders.set_aside_file(json_path)
    rows = []
    for name in names or _suitable_workloads(config):
        model = config.model or _MODELS.get(name, _SMOLVLM)
        logger.info("%s: %s", name, model)
        module = importlib.import_module(f".{WORKLOADS[name]}", __package__)
        for row in harness.run(name, getattr(module, name.replace("-", "_")), config):
            row["model"] = model
            rows.append(row)
        if json_path:
            content: dict[str, object] = {"format_version": FORMAT_VERSION, "device": device, **versions, "rows": rows}
            files.write_json(json_path, content)
    return rows


def _not_in_diffusers() -> set[str]:
    import diffusers

    return {name for name, class_name in _DIFFUSERS_CLASSES.items() if class_name not in dir(diffusers)}


def _suitable_workloads(config: "BenchConfig") -> list[str]:
    unsuitable = _not_in_diffusers()
    if config.on_cpu:
        unsuitable.update(_TOO_LARGE_FOR_A_CPU)
    if config.backend.graphs.saves != "packages":
        unsuitable.add("saved-graphs")
    if importlib.metadata.version("transformers").startswith("4."):
        unsuitable.add("experts")
    if not importlib.util.find_spec("transformers.models.qwen3_5"):
        unsuitable.add("qwen35")
    return [name for name in WORKLOADS if name not in unsuitable]
