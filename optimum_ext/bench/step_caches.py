"""Flux with every second step skipped, against our own call with no cache."""

import math
from collections.abc import Callable

import diffusers
import torch
from diffusers import DiffusionPipeline
from torch import Tensor

from .. import api
from ..compat import diffusers_caches
from ..errors import OptimumExtError
from . import real_shapes
from .diffusion import depth, load
from .harness import BenchConfig, RunResult, Workload

_STEPS = 8
_SHARE_OF_ALLOWED = 0.9


def _skip_next_step_if_odd(pipe: DiffusionPipeline, step: int, *_: object) -> dict[str, Tensor]:
    """Set the first-block cache's threshold, since random weights give no useful one."""
    if hook := diffusers_caches.hook_of(pipe.transformer.transformer_blocks[0]):
        hook.threshold = -1.0 if step % 2 else math.inf
    return {}


def _workload(config: BenchConfig, cache: object, blocks_always_run: int) -> Workload:
    """Time the denoising steps alone. Flux's two kinds of block cost the same, which gives the allowed speed-up."""
    pixels = 256 if config.on_cpu else 1024
    blocks = 3 * depth(config)
    allowed = 2 * blocks / (blocks + blocks_always_run)
    row = f"{pixels} px, {_STEPS} steps; skipping allows {allowed:.2f}"

    def make() -> DiffusionPipeline:
        return real_shapes.flux(config.dtype, config.device, depth(config))

    def denoiser(optimized: bool, cached: bool) -> Callable[[], RunResult]:
        pipe = load(config, make, optimized)
        pipe.set_progress_bar_config(disable=True)
        if cached:
            pipe.transformer.enable_cache(cache)
        with torch.no_grad():
            text, pooled, _ = pipe.encode_prompt("a lighthouse", None)
        options = {"prompt_embeds": text, "pooled_prompt_embeds": pooled, "height": pixels, "width": pixels}
        options |= {"num_inference_steps": _STEPS, "callback_on_step_end": _skip_next_step_if_odd}

        def run() -> RunResult:
            skipped_before, started = api.report(pipe).skipped_steps, config.clock()
            latents = pipe(**options, generator=torch.Generator().manual_seed(0), output_type="latent").images
            seconds = config.clock() - started
            if optimized and cached and api.report(pipe).skipped_steps - skipped_before != _STEPS // 2:
                raise OptimumExtError("The step cache did not skip half of the steps, so it was not timed.")
            return RunResult(latents.cpu(), {row: seconds})

        return run

    def build(side: str) -> Callable[[], RunResult]:
        if side != "stock":
            return denoiser(optimized=side == "ours", cached=True)
        # The baseline's time is ours with no cache. Its values, which ours must match, are stock's with the cache.
        expected = denoiser(optimized=False, cached=True)().result
        uncached = denoiser(optimized=True, cached=False)
        return lambda: RunResult(expected, uncached().seconds)

    return Workload(build, {row: round(_SHARE_OF_ALLOWED * allowed, 2)}, baseline="no cache")


def first_block_cache(config: BenchConfig) -> Workload:
    return _workload(config, diffusers.FirstBlockCacheConfig(), blocks_always_run=1)


def mag_cache(config: BenchConfig) -> Workload:
    settings = {"max_skip_steps": 1, "retention_ratio": 0.0, "num_inference_steps": _STEPS}
    return _workload(config, diffusers.MagCacheConfig(mag_ratios=[1.0] * _STEPS, **settings), blocks_always_run=0)
