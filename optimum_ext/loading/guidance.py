"""A pipeline's default steps and guidance, and the settings that it would take and then pass over."""

import inspect
from collections.abc import Mapping
from typing import Any

from diffusers import DiffusionPipeline

from .. import compat
from ..compat import accepts

_DISTILLED_DEFAULTS = {"num_inference_steps": 4, "guidance_scale": 1.0}  # klein's, whose class has its base model's


def defaults(pipe: DiffusionPipeline) -> dict[str, float]:
    """Return the steps, guidance and strength for a call that names none, as far as the pipeline has them."""
    parameters = inspect.signature(pipe.__call__).parameters
    names = ("num_inference_steps", "guidance_scale", "true_cfg_scale", "strength")
    found = {name: parameters[name].default for name in names if name in parameters}
    if pipe.config.get("is_distilled"):
        found |= _DISTILLED_DEFAULTS
    return {name: value for name, value in found.items() if value is not None}


def why_no_steps(pipe: DiffusionPipeline, settings: Mapping[str, Any]) -> str | None:
    """Say why a call would run no valid denoising step, if it would run none."""
    settings = {**defaults(pipe), **settings}
    strength, steps = settings.get("strength", 1), settings["num_inference_steps"]
    if steps == 1 and pipe.scheduler.config.get("shift_terminal"):
        return "This model's scheduler divides by zero with 1 step."
    return f"A strength of {strength} leaves none of {steps} step(s)." if strength * steps < 1 else None


def ignores_guidance_scale(pipe: DiffusionPipeline) -> bool:
    """Beside `true_cfg_scale`, `guidance_scale` is only an input of a distilled model."""
    return accepts(pipe.__call__, "true_cfg_scale") and not pipe.transformer.config.guidance_embeds


def unused(pipe: DiffusionPipeline, settings: Mapping[str, Any]) -> dict[str, str]:
    """Return those of a call's settings that would change nothing, each with the reason."""
    reasons = {}
    if settings.get("guidance_scale") and ignores_guidance_scale(pipe):
        reasons["guidance_scale"] = "this model's guidance is true_cfg_scale"
    if settings.get("guidance_scale", 0) > 1 and pipe.config.get("is_distilled"):
        reasons["guidance_scale"] = "this model is distilled, and has no guidance"
    if "true_cfg_scale" in settings and not accepts(pipe.__call__, "true_cfg_scale"):
        reasons["true_cfg_scale"] = "this model's guidance is guidance_scale"
    if settings.get("negative_prompt", "").strip() and (reason := _unguided(pipe, {**defaults(pipe), **settings})):
        reasons["negative_prompt"] = reason
    return reasons


def _unguided(pipe: DiffusionPipeline, settings: Mapping[str, float]) -> str | None:
    """Say why a call makes no pass for a negative prompt, if it makes none."""
    if accepts(pipe.__call__, "true_cfg_scale"):
        return "it counts only with a true_cfg_scale above 1" if settings["true_cfg_scale"] <= 1 else None
    if hasattr(pipe, "unet") and pipe.unet.config.time_cond_proj_dim:
        return "this model is distilled, and makes no pass for one"
    threshold = 0 if compat.diffusers.is_guided_at(pipe, 1.0) else 1  # Z-Image counts from 0
    if settings["guidance_scale"] <= threshold:
        return f"it counts only with a guidance_scale above {threshold}"
    return None
