"""`/v1/images/generations` and `/v1/images/edits`, for a diffusion pipeline."""

import functools

from PIL.Image import Image

from ... import api
from ...diffusion import pipeline, supported
from ...loading import adapters, pipelines, step_caches
from ...loading.device_config import OptimizeOptions, builds_graphs
from ...loading.pipeline_checkpoint import PipelineCheckpoint
from ..config import ServeConfig
from ..model_route import Service
from .route import ImageRoute
from .worker import ImageItem, ImageWorker


def load(config: ServeConfig, options: OptimizeOptions) -> Service[ImageItem, Image]:
    checkpoint = PipelineCheckpoint(
        config.model_name_or_path, config.variant, config.single_file_config, token=config.token
    )
    step_caches.check(config, checkpoint)
    pipes = pipelines.load_for_images(checkpoint, options["dtype"])
    first, *others = pipes.values()
    if config.lora_id:
        adapters.merge_into_pipeline(first, config.lora_id, token=config.token)
    step_caches.enable(config, pipes.values())
    api.optimize(first, **options)
    for pipe in others:  # their models are ready, and sharded or quantized ones cannot be optimized twice
        if pipe is not first and supported.family_of(pipe):
            pipeline.install(pipe)
    worker = ImageWorker(pipes, config, builds_graphs(options))
    return Service(worker, functools.partial(ImageRoute, worker))
