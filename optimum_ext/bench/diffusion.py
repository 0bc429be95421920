"""The diffusion workloads."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import diffusers
import numpy as np
import torch
from diffusers import DiffusionPipeline
from PIL import Image

from .. import api, backends, patches
from ..errors import OptimumExtError
from ..io.images import SAMPLE_IMAGE, load_image
from ..loading import from_pretrained
from ..loading.device_config import OptimizeOptions
from ..loading.pipeline_checkpoint import PipelineCheckpoint
from ..testing import samples
from . import real_shapes
from .harness import BenchConfig, RunResult, Workload


def _generate(pipe: DiffusionPipeline, **options: object) -> torch.Tensor:
    pipe.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    return pipe(prompt="a lighthouse", generator=generator, output_type="pt", **options).images.cpu()


def load(config: BenchConfig, make: Callable[[], DiffusionPipeline], optimized: bool) -> DiffusionPipeline:
    """Put the workload's pipeline, or the user's own, on the device."""
    pipe = PipelineCheckpoint(config.model).load(diffusers.DiffusionPipeline, config.dtype) if config.model else make()
    if optimized:
        api.optimize(pipe, **config.options)
    for model in patches.components(pipe).values():  # `pipe.to("hpu")` would also change the process's settings
        model.to(config.device)
    return pipe


def depth(config: BenchConfig) -> int:
    return 1 if config.on_cpu else 4


def _image_workload(
    config: BenchConfig,
    make: Callable[[], DiffusionPipeline],
    side_pixels: int,
    target: float | None,
    options_for: Callable[[int], dict[str, object]] = lambda pixels: {},
) -> Workload:
    """Time a whole pipeline call: text encoders, denoising steps and the VAE. A CPU gets less work."""
    pixels, steps = side_pixels, 20
    if config.on_cpu:
        pixels, steps, target = 256, 4, 1.0
    row = f"{pixels} px, {steps} steps"
    options = options_for(pixels)

    def build(side: str) -> Callable[[], RunResult]:
        pipe = load(config, make, optimized=side == "ours")
        if side == "compiled":
            patches.main_model(pipe).compile()

        def run() -> RunResult:
            started = config.clock()
            image = _generate(pipe, height=pixels, width=pixels, num_inference_steps=steps, **options)
            return RunResult(image, {row: config.clock() - started})

        return run

    return Workload(build, {row: target}, {row: 1}, compilable=True, memory_target=1.1 if config.on_cpu else None)


def sd15(config: BenchConfig) -> Workload:
    return _image_workload(config, lambda: real_shapes.stable_diffusion(config.dtype, False, config.device), 512, 2.0)


def sdxl(config: BenchConfig) -> Workload:
    return _image_workload(config, lambda: real_shapes.stable_diffusion(config.dtype, True, config.device), 1024, 1.4)


def flux(config: BenchConfig) -> Workload:
    return _image_workload(config, lambda: real_shapes.flux(config.dtype, config.device, depth(config)), 1024, 1.5)


def sd35(config: BenchConfig) -> Workload:
    return _image_workload(config, lambda: real_shapes.sd3_5(config.dtype, config.device, depth(config)), 1024, 1.5)


def _source(pixels: int) -> Image.Image:
    return load_image(str(SAMPLE_IMAGE)).resize((pixels, pixels))


def kontext(config: BenchConfig) -> Workload:
    def options(pixels: int) -> dict[str, object]:
        return {"image": _source(pixels), "max_area": pixels**2, "_auto_resize": False}

    make = functools.partial(real_shapes.kontext, config.dtype, config.device, depth(config))
    return _image_workload(config, make, 1024, None, options)


def klein(config: BenchConfig) -> Workload:
    def options(pixels: int) -> dict[str, object]:
        layers = {} if config.model else {"text_encoder_out_layers": (1, 2, 3)}
        return {"image": _source(pixels), "guidance_scale": 1.0, **layers}

    make = functools.partial(real_shapes.klein, config.dtype, config.device, depth(config))
    return _image_workload(config, make, 1024, None, options)


def z_image(config: BenchConfig) -> Workload:
    make = functools.partial(real_shapes.z_image, config.dtype, config.device, depth(config))
    return _image_workload(config, make, 1024, None, lambda pixels: {"guidance_scale": 0.0})


@dataclass
class _ColdStart:
    pipe: DiffusionPipeline
    image: np.ndarray
    seconds: float


_cold_starts: list[_ColdStart] = []  # each side of `saved_graphs` keeps its one here, in a process of its own


def _cold_start(config: BenchConfig, folder: str, side: str) -> None:
    """Time the first image with empty compiler caches. "stock" compiles and saves graphs, and "ours" loads them."""
    caches, graphs = os.path.join(folder, side), os.path.join(folder, "graphs")
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=caches, TRITON_CACHE_DIR=caches)
    pipe = (
        from_pretrained.pretrained(diffusers.DiffusionPipeline, config.model)
        if config.model
        else samples.stable_diffusion()
    )
    started = config.clock()
    options: OptimizeOptions = {**config.options, "graphs": "compile"}
    api.optimize(pipe, **options)
    if side == "ours":
        api.load_graphs(pipe, graphs)
    image = _generate(pipe, num_inference_steps=20)
    _cold_starts.append(_ColdStart(pipe, image.float().numpy(), config.clock() - started))
    if side != "ours":
        api.save_graphs(pipe, graphs)


def _time_steps(config: BenchConfig) -> tuple[np.ndarray, dict[str, float]]:
    """Return the cold start's image and time, with the median time of a denoising step now."""
    (cold_start,) = _cold_starts
    timestamps: list[float] = []

    def record_time(*_: object) -> dict[str, torch.Tensor]:
        timestamps.append(config.clock())
        return {}

    _generate(cold_start.pipe, num_inference_steps=500, callback_on_step_end=record_time)
    step = statistics.median(later - earlier for earlier, later in itertools.pairwise(timestamps))
    return cold_start.image, {"first image": cold_start.seconds, "a step": step}


def saved_graphs(config: BenchConfig) -> Workload:
    """Time loading saved graphs against compiling them, for a small pipeline in new processes."""
    # A Gaudi serves one process at a time, and this one holds it.
    if backends.of(config.device).graphs.saves != "packages":
        raise OptimumExtError("The saved-graphs workload runs on a CPU or on CUDA.")
    cleanup = contextlib.ExitStack()
    processes = {}
    folder = cleanup.enter_context(tempfile.TemporaryDirectory())
    for side in ("stock", "ours"):  # the side that compiles also saves
        processes[side] = cleanup.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        processes[side].submit(_cold_start, config, folder, side).result()

    def run(side: str) -> RunResult:
        image, seconds = processes[side].submit(_time_steps, config).result()
        return RunResult(torch.from_numpy(image), seconds)

    def build(side: str) -> Callable[[], RunResult]:
        return lambda: run(side)

    targets: dict[str, float | None] = {"first image": 5.0, "a step": 0.95}
    return Workload(build, targets, baseline="compiling", own_processes=True, close=cleanup.close)
