"""Check a request for images, and answer it."""

import asyncio
import time

from diffusers import DiffusionPipeline
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from PIL.Image import Image

from ... import patches
from ...compat import accepts
from ...diffusion.network import NetworkRuntime
from ...io.images import to_base64
from ...loading import guidance, source_images
from ...loading.source_images import Size, Sources
from ..config import ServeConfig
from ..dispatch import Dispatcher
from ..metrics import Metrics
from ..model_route import Endpoint, ModelRoute, PreprocessorPool
from ..protocol import ApiError, seeds
from . import edit_inputs
from .image_request import MAX_SIDE, ImageEditRequest, ImageRequest
from .worker import ImageItem, ImageWorker

_SIDE_MULTIPLE = 16


class ImageRoute(ModelRoute[ImageItem, Image]):
    def __init__(
        self, worker: ImageWorker, config: ServeConfig, dispatcher: Dispatcher[ImageItem, Image], metrics: Metrics
    ) -> None:
        super().__init__(config, dispatcher, metrics)
        self.worker = worker
        self.decoders = PreprocessorPool(None, config, metrics)
        if config.step_cache:
            denoisers = [NetworkRuntime.of(model) for model in patches.main_models(worker.model).values()]
            metrics.total("skipped_steps", "By the step cache", lambda: sum(one.skipped_steps for one in denoisers))
        self.endpoints = {}
        if "Text2Image" in worker.pipes:
            self.endpoints["/v1/images/generations"] = Endpoint("Make images", ImageRequest, self.generate)
        if worker.pipes.keys() - {"Text2Image"}:
            self.endpoints["/v1/images/edits"] = Endpoint("Edit images", ImageEditRequest, self.edit, takes_form=True)

    async def generate(self, request: Request, body: ImageRequest) -> Response:
        self._check_settings(self.worker.pipes["Text2Image"], body)
        size = self._asked_size(body) or self.worker.default_size
        return await self._answer(request, body, "Text2Image", size, Sources())

    async def edit(self, request: Request, body: ImageEditRequest) -> Response:
        task = self._edit_task(body)
        pipe = self.worker.pipes[task]
        self._check_settings(pipe, body)
        asked_size = self._asked_size(body)
        few_sizes = self.worker.builds_graphs

        def prepare(_: None) -> tuple[Size | None, Sources]:
            sources = edit_inputs.decode(body, self.config)
            size = asked_size or edit_inputs.default_size(pipe, sources.images[0].size, self.config, few_sizes)
            return size, edit_inputs.scaled(pipe, sources, size, self.config, few_sizes)

        size, sources = await self.decoders.run(prepare, edit_inputs.files_of(body))
        self.decoders.budget.hold_bytes(edit_inputs.count_bytes(sources), request.state.cleanup)
        return await self._answer(request, body, task, size, sources)

    async def _answer(
        self, request: Request, body: ImageRequest, task: str, size: Size | None, sources: Sources
    ) -> Response:
        def encode(image: Image) -> str:
            # Some pipelines round a size, and some inpaint only at their own.
            return to_base64(source_images.resized(image, size), body.output_format)

        items = [ImageItem(task, body.pipeline_kwargs, size, sources, seed) for seed in seeds(body.seed, body.n)]
        images = await self.submit(request, items).results()
        data = [{"b64_json": await asyncio.to_thread(encode, image)} for image in images]
        return JSONResponse({"created": int(time.time()), "data": data, "output_format": body.output_format})

    def _edit_task(self, body: ImageEditRequest) -> str:
        """Return an edit's task, and refuse images or a mask that the model does not take."""
        task = "Inpainting" if body.mask else "Image2Image"
        if task not in self.worker.pipes:
            if body.mask:
                raise ApiError("mask is not supported by this model.", "mask", code="unsupported_parameter")
            raise ApiError("mask is required, since this model only inpaints.", "mask")
        limit = min(self.config.max_images, source_images.max_sources(type(self.worker.pipes[task]), bool(body.mask)))
        if len(body.image) > limit:
            raise ApiError(f"{len(body.image)} images are past the limit of {limit} for this model.", "image")
        return task

    def _check_settings(self, pipe: DiffusionPipeline, body: ImageRequest) -> None:
        kwargs = body.pipeline_kwargs
        for name in kwargs:
            if not accepts(pipe.__call__, name):
                raise ApiError(f"{name} is not supported by this model.", name, code="unsupported_parameter")
        for name, reason in guidance.unused(pipe, self.worker.defaults | kwargs).items():
            raise ApiError(f"{name} would change nothing: {reason}.", name, code="unsupported_parameter")
        if cause := guidance.why_no_steps(pipe, self.worker.defaults | kwargs):
            fields = [name for name in ("strength", "num_inference_steps") if accepts(pipe.__call__, name)]
            raise ApiError(f"{cause} Raise {' or '.join(fields)}.", fields[0])

    def _asked_size(self, body: ImageRequest) -> Size | None:
        if body.size is None:
            return None
        width, height = map(int, body.size.split("x"))
        if self.worker.sizes and (width, height) not in self.worker.sizes:
            raise ApiError(f"size must be one of {', '.join(f'{w}x{h}' for w, h in self.worker.sizes)}.", "size")
        if not self.worker.sizes and any(side % _SIDE_MULTIPLE or not 0 < side <= MAX_SIDE for side in (width, height)):
            raise ApiError(f"Each side of size must be a multiple of {_SIDE_MULTIPLE}, up to {MAX_SIDE}.", "size")
        return width, height
