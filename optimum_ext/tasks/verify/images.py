"""`verify text-to-image` and `image-to-image`: the images of a sample of the prompts, from the same noise."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from diffusers import DiffusionPipeline
from PIL import Image
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ... import api, patches
from ...errors import OptimumExtError, warn
from ...io.images import SAMPLE_IMAGE, load_image, to_base64
from ...loading import pipelines, step_caches
from ...loading.device_config import OptimizeOptions, builds_graphs
from ...parallel import world
from ...quantization.config import find as find_fp8_config
from ..diffusion import generate_media, pipeline_inputs
from ..diffusion.config import DiffusionConfig
from .findings import ImageFigures, Pair, StepCacheFigures
from .workload import OurRun, Output, StockAnswers, Stopwatch, Variant, Workload, batches_of, spread, with_progress

_DEFAULT_SAMPLES = 2


class _OnNoise(TorchFunctionMode):
    """Passes each draw from a pipeline's generators through a function."""

    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.replace = replace

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        is_noise = func is torch.randn and kwargs and kwargs.get("generator") is not None
        return self.replace(result) if is_noise else result


def _with_a_source(config: DiffusionConfig) -> DiffusionConfig:
    """Give the sample photograph to a model for editing or inpainting, unless the user gave it an image."""
    spec = pipelines.spec_of_checkpoint(config.checkpoint)
    only_inpaints = list(spec.classes) == ["Inpainting"]
    if config.source_images or not (spec.edits or only_inpaints):
        return config
    warn("This model edits images, so it gets the sample photograph. --base_image names your own.")
    mask = _middle_of(load_image(SAMPLE_IMAGE)) if only_inpaints else None
    return dataclasses.replace(config, source_images=[str(SAMPLE_IMAGE)], mask_image=mask)


def _middle_of(image: Image.Image) -> str:
    """Return a mask for the middle of an image, as a `data:` URL."""
    width, height = image.size
    mask = Image.new("L", image.size)
    mask.paste(255, (width // 4, height // 4, 3 * width // 4, 3 * height // 4))
    return f"data:image/png;base64,{to_base64(mask)}"


class ImageWorkload(Workload):
    task, unit = "text-to-image", "images"
    config: DiffusionConfig

    def __init__(self, config: DiffusionConfig, num_samples: int | None) -> None:
        config = generate_media.settle(_with_a_source(config))
        self.config, self.model_name = config, config.model_name_or_path
        self.few_sizes = builds_graphs(config.optimize_options())
        self.fp8 = find_fp8_config(config.quant_config or False)
        self.assignment = generate_media.RankAssignment(config)
        requests = pipeline_inputs.plan(config)
        wanted = num_samples or max(_DEFAULT_SAMPLES, config.batch_size * self.assignment.num_replicas)
        self.requests = [requests[index] for index in spread(len(requests), wanted)]
        self.num_inputs = len(requests)
        self.names = [f"{request.inputs['prompt']!r} with seed {request.seed}" for request in self.requests]
        self.sources = pipeline_inputs.load_sources(config)
        self.noise: list[Tensor] = []  # what stock drew. A seed gives other noise in fp32 than in bf16
        self.step_cache: StepCacheFigures | None = None

    def load_stock(self, dtype: torch.dtype) -> DiffusionPipeline:
        return generate_media.load_pipeline(self.config, dtype)

    def _draw(self, pipe: DiffusionPipeline, requests: Sequence[pipeline_inputs.MediaRequest]) -> list[Tensor]:
        """Return each request's pixels, from 0 to 1."""
        caller = pipeline_inputs.PipelineCaller(pipe, self.config, self.sources, self.requests[0], self.few_sizes)
        images: list[Tensor] = []
        for batch in with_progress(batches_of(requests, self.config.batch_size), "images"):
            images += torch.from_numpy(caller(list(batch), output_type="np").images).float()
        return images

    def run_stock(self, model: DiffusionPipeline) -> list[Output]:
        def record(noise: Tensor) -> Tensor:
            self.noise.append(noise.to("cpu", copy=True))
            return noise

        self.noise = []
        with _OnNoise(record) if self.config.bf16 else contextlib.nullcontext():
            return [Output(image) for image in self._draw(model, self.requests)]

    def stock_variants(self, model: DiffusionPipeline, stopwatch: Stopwatch) -> Iterator[Variant]:
        def work() -> int:
            return len(self._draw(model, self.requests))

        settings = f"batches of {self.config.batch_size}"
        yield settings, work
        if stopwatch.compile(patches.main_models(model).values()):
            yield f"{settings}, torch.compile", work

    def run_reference(self, model: DiffusionPipeline, answers: StockAnswers) -> list[Tensor]:
        recorded = iter(self.noise)

        def replay(noise: Tensor) -> Tensor:
            earlier = next(recorded, None)
            if earlier is None or earlier.shape != noise.shape:
                raise OptimumExtError("This pipeline draws other noise in fp32 than in bf16. Verify it without --bf16.")
            return earlier.to(noise, copy=True)

        with _OnNoise(replay) if self.config.bf16 else contextlib.nullcontext():
            return self._draw(model, self.requests)

    def run_ours(self, options: OptimizeOptions, answers: StockAnswers, stopwatch: Stopwatch) -> OurRun:
        pipe = self.load_stock(options["dtype"])
        generate_media.optimize(pipe, self.config, self.assignment, options)
        if not self.config.step_cache:
            return self._our_run(pipe, stopwatch)[0]
        # The verdict is without the cache: near its threshold, rounding alone decides whether a step is skipped.
        cached, skipped_steps = self._our_run(pipe, stopwatch)
        step_caches.disable(pipe)
        plain, _ = self._our_run(pipe, stopwatch)
        psnr = _lowest_psnr(cached.outputs.values(), [output.values for output in plain.outputs.values()])
        speedup = plain.timing.seconds / cached.timing.seconds
        skipped_steps = sum(world.gather(skipped_steps if self.assignment.writes else 0))
        self.step_cache = StepCacheFigures(speedup, min(world.gather(psnr)), skipped_steps)
        return plain

    def _our_run(self, pipe: DiffusionPipeline, stopwatch: Stopwatch) -> tuple[OurRun, int]:
        """Draw and time this rank's samples, and count the steps that a cache skips for them."""
        indices = world.part(len(self.requests), self.assignment.replica, self.assignment.num_replicas)
        outputs: dict[int, Output] = {}

        def work() -> int:
            images = self._draw(pipe, [self.requests[index] for index in indices])
            outputs.update(zip(indices, map(Output, images), strict=True))
            return len(images)

        work()
        skipped_steps = api.report(pipe).skipped_steps
        timing = stopwatch.time(f"batches of {self.config.batch_size}", work)
        return OurRun(pipe, outputs, timing, repeats_another_rank=not self.assignment.writes), skipped_steps

    def compare(self, reference: list[Tensor], stock: list[Output], ours: list[Output]) -> ImageFigures:
        return ImageFigures(Pair(_lowest_psnr(ours, reference), _lowest_psnr(stock, reference)), self.step_cache)


def _lowest_psnr(outputs: Iterable[Output], reference: list[Tensor]) -> float:
    pairs = zip(outputs, reference, strict=True)
    squared_errors = [(output.values - expected).square().mean() for output, expected in pairs]
    return float(-10 * torch.stack(squared_errors).max().log10()) if squared_errors else math.inf
