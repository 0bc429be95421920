"""Load the stock diffusers pipeline for a task, and call it. `PipelineSpec` lists the tasks."""

import inspect

import diffusers
import torch
from diffusers import DiffusionPipeline
from diffusers.utils import BaseOutput

from .. import models
from ..errors import OptimumExtError
from ..models.base import PipelineSpec
from . import from_pretrained
from .pipeline_checkpoint import PipelineCheckpoint

_COMMANDS = {
    "Text2Image": "text-to-image",
    "Image2Image": "image-to-image",
    "Inpainting": "inpainting, with an image and a --mask_image",
    "Text2Video": "text-to-video",
    "Image2Video": "image-to-video",
}


def spec_of(pipe: DiffusionPipeline | type[DiffusionPipeline]) -> PipelineSpec:
    """Return what this package knows about the family of a pipeline, or of a pipeline's class."""
    pipeline_class = pipe if isinstance(pipe, type) else type(pipe)
    return models.PIPELINES[str(models.pipeline_family(pipeline_class.__name__))]


def spec_of_checkpoint(checkpoint: PipelineCheckpoint) -> PipelineSpec:
    """Return the same for a checkpoint, and refuse one of an unsupported family."""
    family = models.pipeline_family(checkpoint.class_name)
    if family is None:
        supported = ", ".join(sorted(models.PIPELINES))
        raise OptimumExtError(f"{checkpoint.name} holds a {checkpoint.class_name}. Supported: {supported}.")
    return models.PIPELINES[family]


def class_for(checkpoint: PipelineCheckpoint, task: str, has_controlnet: bool = False) -> type[DiffusionPipeline]:
    """Return the class that runs a task with a checkpoint, or say why there is none. It reads no weights."""
    spec = spec_of_checkpoint(checkpoint)
    classes = spec.classes
    if spec.makes_video and not checkpoint.index.get("expand_timesteps"):  # only Wan 2.2's 5B model does both tasks
        classes = {name: kind for name, kind in classes.items() if kind == checkpoint.class_name}
    holds = f"{checkpoint.name} holds a {checkpoint.class_name}"
    if task not in classes:
        uses = " or ".join(_COMMANDS[name] for name in classes)
        cause = " It takes no --mask_image." if task == "Inpainting" else ""
        raise OptimumExtError(f"{holds}, which is for {uses}.{cause}")
    if has_controlnet and not spec.has_unet:
        raise OptimumExtError(f"{holds}, which takes no --control_image here.")
    name = spec.controlnet_classes[task] if has_controlnet else classes[task]
    if not hasattr(diffusers, name):
        raise OptimumExtError(
            f"{checkpoint.name} needs {name}, which diffusers {diffusers.__version__} lacks. Upgrade it."
        )
    return getattr(diffusers, name)


def load_for_task(
    checkpoint: PipelineCheckpoint, task: str, dtype: torch.dtype, controlnet: str | None = None
) -> DiffusionPipeline:
    """Load a checkpoint as the pipeline for `task`."""
    pipeline_class = class_for(checkpoint, task, bool(controlnet))
    components = {}
    if controlnet:
        components["controlnet"] = from_pretrained.pretrained(
            diffusers.ControlNetModel, controlnet, dtype, token=checkpoint.token
        )
    pipe = _load(checkpoint, task if spec_of(pipeline_class).makes_video else _saved_task(checkpoint), dtype)
    if reason := _unsuited(pipe, task):
        raise OptimumExtError(f"{checkpoint.name} {reason}")
    return _derive(pipe, pipeline_class, **components)


def load_for_images(checkpoint: PipelineCheckpoint, dtype: torch.dtype) -> dict[str, DiffusionPipeline]:
    """Load a checkpoint once, and return a pipeline for each task that it can do. They share their components."""
    spec = spec_of_checkpoint(checkpoint)
    if spec.makes_video:
        raise OptimumExtError(f"{checkpoint.name} makes videos, and is for text-to-video or image-to-video.")
    pipe = _load(checkpoint, _saved_task(checkpoint), dtype)
    return {
        task: _derive(pipe, getattr(diffusers, name))
        for task, name in spec.classes.items()
        if hasattr(diffusers, name) and not _unsuited(pipe, task)
    }


def _saved_task(checkpoint: PipelineCheckpoint) -> str:
    spec = spec_of_checkpoint(checkpoint)
    pairs = (*spec.classes.items(), *spec.controlnet_classes.items())
    return next(task for task, name in pairs if name == checkpoint.class_name)


def _load(checkpoint: PipelineCheckpoint, task: str, dtype: torch.dtype) -> DiffusionPipeline:
    """Load a checkpoint without any ControlNet that was saved with it."""
    pipeline_class = class_for(checkpoint, task)
    fp32_parts = {name: checkpoint.load_component(name, torch.float32) for name in spec_of(pipeline_class).fp32_parts}
    return checkpoint.load(pipeline_class, dtype, **fp32_parts)


def _derive(pipe: DiffusionPipeline, pipeline_class: type[DiffusionPipeline], **more: object) -> DiffusionPipeline:
    """Return a pipeline of a class, with the components and settings of `pipe`. `from_pipe` would cast them."""
    if type(pipe) is not pipeline_class:
        known = {**pipe.config, **pipe.components, **more}
        parameters = inspect.signature(pipeline_class.__init__).parameters
        pipe = pipeline_class(**{name: known[name] for name in parameters if name in known})
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _unsuited(pipe: DiffusionPipeline, task: str) -> str | None:
    """Say why a checkpoint cannot do a task that its family has, if it cannot."""
    if hasattr(pipe, "unet") and pipe.unet.config.in_channels == 9 and task != "Inpainting":
        return f"is for {_COMMANDS['Inpainting']}."
    if pipe.config.get("requires_aesthetics_score") and task == "Text2Image":
        return "is a refiner, which needs an image to start from. Use image-to-image."
    return None


def call(pipe: DiffusionPipeline, **kwargs: object) -> BaseOutput:
    """Call a pipeline, and raise `OptimumExtError` if it refuses the settings."""
    try:
        return pipe(**kwargs)
    except ValueError as error:  # how pipelines refuse a size, a strength or a step count
        raise OptimumExtError(f"{type(pipe).__name__} refuses these settings: {error}") from error
    except AssertionError as error:
        if "divisible by mesh size" not in str(error):
            raise
        raise OptimumExtError("--context_parallel_size does not divide the tokens. Choose another size.") from error
