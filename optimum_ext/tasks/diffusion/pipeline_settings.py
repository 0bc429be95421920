"""Turn the flags for steps, guidance and strength into a pipeline's arguments, and name those that have no effect."""

from diffusers import DiffusionPipeline

from ...compat import accepts
from ...errors import OptimumExtError, warn
from ...loading import guidance, pipelines
from .config import DiffusionConfig


def check_taken(pipe: DiffusionPipeline, argument: str) -> None:
    if not accepts(pipe.__call__, argument):
        raise OptimumExtError(f"{type(pipe).__name__} takes no {argument}. Drop that flag.")


def choose(pipe: DiffusionPipeline, config: DiffusionConfig) -> dict[str, float]:
    """Return the pipeline's arguments that all calls share, apart from the size."""
    defaults = guidance.defaults(pipe)
    settings = {"num_inference_steps": config.num_inference_steps, "guidance_scale": config.guidance_scale}
    if pipelines.spec_of(pipe).own_defaults:
        settings |= {name: defaults[name] for name in settings if name in defaults and name not in config.given_flags}
    if guidance.ignores_guidance_scale(pipe):
        del settings["guidance_scale"]
    optional = {
        "eta": config.eta or None,
        "strength": _strength(pipe, config),
        "true_cfg_scale": config.true_cfg_scale,
        "num_frames": config.video.num_frames if config.video else None,
    }
    settings |= {name: value for name, value in optional.items() if value is not None}
    for name in settings:
        check_taken(pipe, name)
    if reason := guidance.why_no_steps(pipe, settings):
        higher_strength = "--strength 1, or " if "strength" in defaults else ""
        raise OptimumExtError(f"{reason} Give {higher_strength}more --num_inference_steps.")
    _warn_of_unused_guidance(pipe, config, defaults | settings)
    return settings


def _strength(pipe: DiffusionPipeline, config: DiffusionConfig) -> float | None:
    """Return the strength. The default of image-to-image is for redrawing a whole image."""
    if "strength" not in config.given_flags:
        return None if config.mask_image or pipelines.spec_of(pipe).edits else config.strength
    if not accepts(pipe.__call__, "strength"):
        raise OptimumExtError(f"{type(pipe).__name__} edits by its prompt alone, and takes no --strength.")
    return config.strength


def _warn_of_unused_guidance(pipe: DiffusionPipeline, config: DiffusionConfig, settings: dict[str, float]) -> None:
    asked = {"guidance_scale": config.guidance_scale} if "guidance_scale" in config.given_flags else {}
    if reason := guidance.unused(pipe, asked).get("guidance_scale"):
        warn(f"This model has no use for --guidance_scale: {reason}.")
    negative_prompt = " ".join(config.negative_prompts or ())
    if reason := guidance.unused(pipe, {**settings, "negative_prompt": negative_prompt}).get("negative_prompt"):
        warn(f"This model passes over --negative_prompts: {reason}.")
    if settings.get("true_cfg_scale", 0) > 1 and not config.negative_prompts:
        warn(
            'This model has guidance only with a negative prompt. For none in particular, give --negative_prompts " ".'
        )
