"""The diffusion workloads."""

import concurrent.futures
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import diffusers
import torch

from .. import api, backends, loading, samples
from ..errors import OptimumExtError
from . import real_shapes
from .harness import Sample, Setup, Workload


def _draw(pipe: Any, **options: Any) -> torch.Tensor:
    pipe.set_progress_bar_config(disable=True)
    return pipe("a lighthouse", generator=torch.Generator().manual_seed(0), output_type="pt", **options).images.cpu()


def _image(setup: Setup, xl: bool, side_pixels: int, target: float) -> Workload:
    """A whole pipeline call: text encoder, guided DDIM steps and the VAE. A CPU draws smaller, in fewer steps."""
    pixels, steps, target = (256, 4, 1.0) if setup.on_cpu else (side_pixels, 20, target)
    row = f"{pixels} px, {steps} steps"

    def build(side: str) -> Callable[[], Sample]:
        if setup.model:
            pipe = loading.pretrained(diffusers.DiffusionPipeline, setup.model, setup.dtype)
        else:
            pipe = real_shapes.stable_diffusion(setup.dtype, xl)
        if side == "ours":
            api.optimize(pipe, **setup.options)
        for model in pipe.components.values():  # `pipe.to("hpu")` would also change the process's settings
            if isinstance(model, torch.nn.Module):
                model.to(setup.device)
        if side == "compiled":
            pipe.unet.compile()

        def run() -> Sample:
            started = setup.clock()
            image = _draw(pipe, height=pixels, width=pixels, num_inference_steps=steps)
            return Sample(image, {row: setup.clock() - started})

        return run

    return Workload(build, {row: target}, {row: 1}, compilable=True)


def sd15(setup: Setup) -> Workload:
    return _image(setup, False, 512, 2.0)


def sdxl(setup: Setup) -> Workload:
    return _image(setup, True, 1024, 1.4)


def _cold_start(setup: Setup, folder: str, load: bool) -> tuple[Any, dict[str, float]]:
    """Runs in a new process, with empty compiler caches."""
    with tempfile.TemporaryDirectory() as caches:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=caches, TRITON_CACHE_DIR=caches)
        pipe = (
            loading.pretrained(diffusers.DiffusionPipeline, setup.model) if setup.model else samples.stable_diffusion()
        )
        started = setup.clock()
        api.optimize(pipe, **{**setup.options, "graphs": "compile"})
        if load:
            api.load_graphs(pipe, folder)
        image = _draw(pipe, num_inference_steps=20)
        first = setup.clock() - started
        if not load:
            api.save_graphs(pipe, folder)
        stamps: list[float] = []

        def stamp(*_: Any) -> dict[str, Any]:
            stamps.append(setup.clock())
            return {}

        _draw(pipe, num_inference_steps=500, callback_on_step_end=stamp)
        step = statistics.median(later - earlier for earlier, later in zip(stamps, stamps[1:], strict=False))
        return image.float().numpy(), {"first image": first, "a step": step}


def saved_graphs(setup: Setup) -> Workload:
    """A small pipeline's first image in a new process: loading saved graphs, against compiling them."""
    if backends.of(setup.device).saves != "packages":  # a Gaudi serves one process at a time, and this one holds it
        raise OptimumExtError("The saved-graphs workload runs on a CPU or on CUDA.")
    folder = tempfile.TemporaryDirectory()

    def in_new_process(load: bool) -> Sample:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            image, seconds = pool.submit(_cold_start, setup, folder.name, load).result()
        return Sample(torch.from_numpy(image), seconds)

    compiled = in_new_process(load=False)

    def build(side: str) -> Callable[[], Sample]:
        return lambda: in_new_process(load=True) if side == "ours" else compiled

    return Workload(build, {"first image": 5.0, "a step": 0.95}, baseline="compiling", own_processes=True)
