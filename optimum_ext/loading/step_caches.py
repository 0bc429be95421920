"""Turn on one of diffusers' step caches, for the commands and the server."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import diffusers
from diffusers import DiffusionPipeline

from .. import compat, models, patches
from ..compat import diffusers_caches
from ..errors import OptimumExtError
from ..options import STEP_CACHE_THRESHOLDS
from . import guidance
from .pipeline_checkpoint import PipelineCheckpoint


@dataclass(frozen=True, kw_only=True)
class StepCacheConfig:
    step_cache: str | None = None  # "first_block" or "mag"
    step_cache_threshold: float | None = None
    mag_ratios: list[float] | None = None  # from a calibration run of any length

    @property
    def threshold(self) -> float:
        given = self.step_cache_threshold
        return STEP_CACHE_THRESHOLDS[str(self.step_cache)] if given is None else given


def check(config: StepCacheConfig, checkpoint: PipelineCheckpoint) -> None:
    """Refuse a cache that the checkpoint cannot have. It reads no weights."""
    if config.step_cache is None:
        return
    flag = f"--step_cache {config.step_cache}"
    denoisers = checkpoint.denoiser_classes
    kinds = models.step_caches_of(denoisers[0])
    if config.step_cache not in kinds:
        remedy = f"Use {kinds[0]}." if kinds else "Step caches are for Flux, Flux 2, Qwen-Image and Wan."
        raise OptimumExtError(f"{checkpoint.name} has a {denoisers[0]}, which takes no {flag}. {remedy}")
    if config.step_cache != "mag":
        return
    if "MagCacheConfig" not in dir(diffusers):
        raise OptimumExtError(f"diffusers {diffusers.__version__} is too old for {flag}. Upgrade it.")
    if len(denoisers) > 1:
        raise OptimumExtError(f"{flag} is for one transformer, and {checkpoint.name} has two. Use first_block.")
    if not config.mag_ratios and models.pipeline_family(checkpoint.class_name) != "Flux":
        raise OptimumExtError(f"{flag} needs this model's --mag_ratios. diffusers has them only for FLUX.1.")


def enable(config: StepCacheConfig, pipes: Collection[DiffusionPipeline]) -> None:
    """Turn the cache on for pipelines that share their denoisers."""
    if config.step_cache is None:
        return
    for pipe in pipes:
        if not compat.mentions(type(pipe).__call__, "cache_context"):
            raise _too_old_for(pipe)
    for denoiser in _denoisers(next(iter(pipes))):
        try:
            denoiser.enable_cache(_stock_config(config))
        except ValueError as error:  # diffusers has not registered this denoiser's blocks
            raise _too_old_for(denoiser) from error


def _stock_config(config: StepCacheConfig) -> object:
    if config.step_cache == "mag":
        return diffusers.MagCacheConfig(config.threshold, mag_ratios=[1.0])  # `fit_to_call` gives the ratios
    return diffusers.FirstBlockCacheConfig(config.threshold)


def _too_old_for(part: object) -> OptimumExtError:
    name = type(part).__name__
    return OptimumExtError(f"In diffusers {diffusers.__version__}, {name} takes no --step_cache. Upgrade it.")


def disable(pipe: DiffusionPipeline) -> None:
    for denoiser in _denoisers(pipe):
        denoiser.disable_cache()


def fit_to_call(config: StepCacheConfig, pipe: DiffusionPipeline, settings: Mapping[str, Any]) -> None:
    """Give MagCache one ratio for each step that a call will run. A strength below 1 leaves out the first steps."""
    if config.step_cache != "mag" or not pipe.transformer.is_cache_enabled:
        return
    settings = {**guidance.defaults(pipe), **settings}
    steps = settings["num_inference_steps"]
    left_out = int(steps - steps * settings.get("strength", 1))
    ratios = config.mag_ratios or diffusers_caches.flux_mag_ratios()
    whole_schedule = diffusers.MagCacheConfig(num_inference_steps=steps, mag_ratios=ratios).mag_ratios
    cache = diffusers_caches.config_of(pipe.transformer)
    cache.num_inference_steps, cache.mag_ratios = steps - left_out, whole_schedule[left_out:]


def _denoisers(pipe: DiffusionPipeline) -> list[Any]:
    return list(patches.main_models(pipe).values())
