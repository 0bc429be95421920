"""Make images one at a time, with the pipeline for each one's task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from diffusers import DiffusionPipeline
from PIL import Image

from ...errors import OptimumExtError, warn
from ...loading import guidance, pipelines, source_images, step_caches
from ...loading.pipeline_prompts import PromptEscaper
from ...loading.source_images import Size, Sources
from ...loading.step_caches import StepCacheConfig
from ..config import ServeConfig
from ..dispatch import Worker, WorkerOutput

T = TypeVar("T")
_WARM_UP_STEPS = 4


@dataclass(frozen=True)
class ImageItem:
    task: str
    pipeline_kwargs: Mapping[str, str | float]
    size: Size | None  # None leaves it to the pipeline
    sources: Sources
    seed: int


class _Abandoned(Exception):
    """Nobody waits for the image any more."""


class ImageWorker(Worker[ImageItem, Image.Image]):
    """Makes one image at each step."""

    running: set[int]

    def __init__(self, pipes: Mapping[str, DiffusionPipeline], config: ServeConfig, builds_graphs: bool) -> None:
        """`pipes` has a pipeline for each task. They share their components."""
        super().__init__(next(iter(pipes.values())), 1)
        self.pipes = pipes
        self.config = config
        self.running = set()
        self.builds_graphs = builds_graphs
        self.escaper = PromptEscaper(self.model)
        self.sizes = list(config.image_sizes)  # that a request may ask for; if empty, any
        self.default_size = self.sizes[0] if self.sizes else None
        configured = {
            name: getattr(config, name) for name in ("num_inference_steps", "guidance_scale", "true_cfg_scale")
        }
        self.defaults: dict[str, float] = {name: value for name, value in configured.items() if value is not None}
        for name, reason in guidance.unused(self.model, self.defaults).items():
            warn(f"--{name} changes nothing: {reason}.")
            del self.defaults[name]

    def warm_up(self) -> None:
        """Run each task at each size. Afterwards a request may ask only for those sizes."""
        if not self.builds_graphs:
            return
        if not self.sizes and "Text2Image" in self.pipes:
            self.sizes = [self._warm_up_for("Text2Image", None).size]
        self.sizes = self.sizes or [(source_images.default_side(self.model),) * 2]
        for size in self.sizes:
            for task in self.pipes:
                if task != "Text2Image" or self.default_size:
                    self._warm_up_for(task, size)

    def _warm_up_for(self, task: str, size: Size | None) -> Image.Image:
        """Run with and without guidance, which doubles the batch."""
        skips_steps = StepCacheConfig(step_cache=self.config.step_cache, mag_ratios=[1.0])
        sources = Sources()
        if size and task != "Text2Image":
            mask = Image.new("L", size, "white") if task == "Inpainting" else None
            sources = Sources((Image.new("RGB", size),), mask)
        for guidance_scale in (0.0, 2.0):
            kwargs: dict[str, str | float] = {
                "prompt": "",
                "num_inference_steps": _WARM_UP_STEPS,
                "guidance_scale": guidance_scale,
            }
            image = self._generate(ImageItem(task, kwargs, size, sources, 0), skips_steps)
        return image

    def abort(self, item_id: int) -> None:
        super().abort(item_id)
        self.running.discard(item_id)

    def step(self) -> list[WorkerOutput[Image.Image]]:
        item_id = self.waiting_in_order()[0]
        item = self.take(item_id)
        self.running = {item_id}
        try:
            return [WorkerOutput(item_id, self._generate(item, self.config, self._stop_if_abandoned))]
        except _Abandoned:
            return []
        except OptimumExtError as error:
            return [WorkerOutput(item_id, error)]
        finally:
            self.running = set()

    def _stop_if_abandoned(self, pipe: DiffusionPipeline, step: int, timestep: object, tensors: T) -> T:
        """The pipeline's callback after each denoising step."""
        if not (self.follow_commands() and self.running):
            raise _Abandoned
        return tensors

    def _generate(
        self, item: ImageItem, step_cache: StepCacheConfig, callback: Callable[..., object] | None = None
    ) -> Image.Image:
        pipe = self.pipes[item.task]
        kwargs: dict[str, str | float] = {**self.defaults, **item.pipeline_kwargs}
        if float(kwargs.get("true_cfg_scale", 0)) > 1:
            kwargs.setdefault("negative_prompt", " ")  # without one, there would be no guidance
        kwargs |= {name: self.escaper(text) for name, text in kwargs.items() if isinstance(text, str)}
        step_caches.fit_to_call(step_cache, pipe, kwargs)
        output = pipelines.call(
            pipe,
            **(guidance.defaults(pipe) | kwargs),
            **source_images.arguments(pipe, item.sources, item.size),
            generator=torch.Generator().manual_seed(item.seed),
            callback_on_step_end=callback,
        )
        return output.images[0]
