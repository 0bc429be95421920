"""The stock pipeline that `text-to-image`'s flags ask for, and the keywords to call it with."""

from dataclasses import dataclass
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import Image

from ... import models
from ...compat import accepts
from ...errors import OptimumExtError, require
from ...io import loading
from ...io.images import load_image
from ...options import SCHEDULERS
from ..device import DeviceConfig


@dataclass(frozen=True, kw_only=True)
class PipelineConfig(DeviceConfig):
    model_name_or_path: str
    height: int
    width: int
    scheduler: str | None
    timestep_spacing: str | None
    num_inference_steps: int
    guidance_scale: float
    eta: float
    use_freeu: bool
    use_zero_snr: bool
    base_image: str | None
    mask_image: str | None
    strength: float | None
    control_image: str | None
    controlnet_model_name_or_path: str
    control_preprocessing_type: str
    lora_id: str | None
    lora_scale: float | None
    unet_adapter_name_or_path: str | None
    text_encoder_adapter_name_or_path: str | None


def load(config: PipelineConfig, dtype: torch.dtype) -> Any:
    name = config.model_name_or_path
    saved = loading.pipeline_class(name)
    family = models.pipeline_family(saved)
    if family is None:
        raise OptimumExtError(f"{name} holds a {saved}. Supported: {', '.join(sorted(models.PIPELINES))}.")
    task = "Inpaint" if config.mask_image else "Img2Img" if config.base_image else ""
    if config.control_image:
        task = f"ControlNet{task}"
    has_unet = models.PIPELINES[family].has_unet
    if not has_unet and (task or config.use_freeu or config.unet_adapter_name_or_path):
        raise OptimumExtError(f"{family} takes no --base_image, --control_image, --use_freeu or UNet adapter here.")
    parts = {}
    if config.control_image:
        parts["controlnet"] = loading.pretrained(diffusers.ControlNetModel, config.controlnet_model_name_or_path, dtype)
    pipe = loading.pretrained(getattr(diffusers, f"{family}{task}Pipeline"), name, dtype, **parts)
    pipe.set_progress_bar_config(disable=True)
    _set_scheduler(pipe, config, has_unet)
    _merge_adapters(pipe, config)
    if config.use_freeu:
        pipe.enable_freeu(**models.PIPELINES[family].freeu)
    return pipe


def load_for_text(name: str, dtype: torch.dtype, lora_id: str | None, token: str | None) -> Any:
    pipe = loading.pretrained(diffusers.AutoPipelineForText2Image, name, dtype, token=token)
    pipe.set_progress_bar_config(disable=True)
    if lora_id:
        _merge_lora(pipe, lora_id, None)
    return pipe


def call(pipe: Any, **keywords: Any) -> Any:
    try:
        return pipe(**keywords)
    except ValueError as error:  # how pipelines refuse a size, a strength or a step count
        raise OptimumExtError(f"{type(pipe).__name__} refuses these settings: {error}") from error


def _set_scheduler(pipe: Any, config: PipelineConfig, has_unet: bool) -> None:
    name = config.scheduler or ("ddim" if has_unet else "default")
    if name != "default" and has_unet == name.startswith("flow_match"):
        raise OptimumExtError(f"--scheduler {name} does not suit {type(pipe).__name__}. Use --scheduler default.")
    kind = type(pipe.scheduler) if name == "default" else getattr(diffusers, str(SCHEDULERS[name]))
    changes = {"timestep_spacing": config.timestep_spacing, "rescale_betas_zero_snr": config.use_zero_snr or None}
    if has_unet and name != "default":
        changes["timestep_spacing"] = config.timestep_spacing or "linspace"
    changes = {key: value for key, value in changes.items() if value is not None}
    for key in changes:
        if not accepts(kind.__init__, key):
            raise OptimumExtError(f"{kind.__name__} has no {key}. Drop that flag, or choose another --scheduler.")
    if name != "default" or changes:
        pipe.scheduler = kind.from_config(pipe.scheduler.config, **changes)


def _merge_adapters(pipe: Any, config: PipelineConfig) -> None:
    """A merged adapter costs nothing at run time, and can be sharded and quantized."""
    adapters = {"unet": config.unet_adapter_name_or_path, "text_encoder": config.text_encoder_adapter_name_or_path}
    for part, name in adapters.items():
        if name:
            with loading.reading(f"the adapter {name}"):
                adapted = require("peft", "lora").PeftModel.from_pretrained(getattr(pipe, part), name)
            setattr(pipe, part, adapted.merge_and_unload())
    if config.lora_id:
        _merge_lora(pipe, config.lora_id, config.lora_scale)


def _merge_lora(pipe: Any, lora_id: str, scale: float | None) -> None:
    require("peft", "lora")
    with loading.reading(f"the LoRA {lora_id}"):
        pipe.load_lora_weights(lora_id)
    if not any(pipe.get_list_adapters().values()):
        raise OptimumExtError(f"The LoRA {lora_id} has no weights for {type(pipe).__name__}.")
    pipe.fuse_lora(lora_scale=1.0 if scale is None else scale)
    pipe.unload_lora_weights()


def images(config: PipelineConfig) -> dict[str, Image.Image]:
    """The input images, under the pipeline's keywords."""
    control = "control_image" if config.base_image else "image"
    sources = {"image": config.base_image, "mask_image": config.mask_image}
    found = {key: load_image(source) for key, source in sources.items() if source}
    if config.control_image:
        found[control] = load_image(config.control_image)
        if config.control_preprocessing_type.lower() == "canny":
            edges = require("cv2", "canny").Canny(np.asarray(found[control]), 100, 200)
            found[control] = Image.fromarray(edges).convert("RGB")
    return found


def settings(config: PipelineConfig) -> dict[str, Any]:
    """The keywords that all calls share, apart from images."""
    optional = {"height": config.height, "width": config.width, "eta": config.eta, "strength": config.strength}
    chosen = {"num_inference_steps": config.num_inference_steps, "guidance_scale": config.guidance_scale}
    return chosen | {key: value for key, value in optional.items() if value}
