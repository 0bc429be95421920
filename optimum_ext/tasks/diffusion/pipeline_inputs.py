"""Plan which images or videos to make, and call the pipeline for a batch of them."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from diffusers import DiffusionPipeline
from diffusers.utils import BaseOutput
from PIL import Image
from torch import Tensor

from ...compat import accepts
from ...errors import OptimumExtError, require, warn
from ...io import files
from ...io.images import load_image
from ...io.masks import load_mask
from ...loading import pipelines, source_images, step_caches
from ...loading.pipeline_prompts import PromptEscaper
from ...loading.source_images import Size, Sources
from . import pipeline_settings
from .config import DiffusionConfig

_MAX_RESULTS = 10_000_000
_OTHER_PROMPT_FLAGS = ("prompts_2", "prompts_3", "negative_prompts", "negative_prompts_2", "negative_prompts_3")
_WAN_SIZE = (832, 480)  # the pipeline's default
_COMPEL_OUTPUTS = {  # the pipeline's argument: compel's attribute
    "prompt_embeds": "embeds",
    "pooled_prompt_embeds": "pooled_embeds",
    "negative_prompt_embeds": "negative_embeds",
    "negative_pooled_prompt_embeds": "negative_pooled_embeds",
}


@dataclass(frozen=True, slots=True)
class MediaRequest:
    """One image or video to make."""

    seed: int
    inputs: dict[str, str]  # its prompts and a video's first frame, under the pipeline's argument names


def plan(config: DiffusionConfig) -> list[MediaRequest]:
    """Return a request for every result, over all ranks."""
    prompts = files.read_lines(config.prompts_file, "prompts file") if config.prompts_file else config.prompts
    first_frames = config.video.image_path if config.video else None
    num_prompts = len(first_frames) if first_frames and len(prompts) == 1 else len(prompts)
    other_prompts = {flag: getattr(config, flag) for flag in _OTHER_PROMPT_FLAGS}
    columns = {}
    for flag, values in {"prompts": prompts, **other_prompts, "image_path": first_frames}.items():
        if not values:
            continue
        if len(values) not in (1, num_prompts):
            noun = "images" if flag == "image_path" else "texts"
            raise OptimumExtError(f"--{flag} has {len(values)} {noun} for {num_prompts} prompts. Give 1, or one each.")
        argument = flag.replace("prompts", "prompt").removesuffix("_path")
        columns[argument] = values * (num_prompts // len(values))
    per_prompt = config.num_images_per_prompt
    total = num_prompts * per_prompt
    if total > _MAX_RESULTS:
        raise OptimumExtError(f"{total:,} results are past the limit of {_MAX_RESULTS:,}. Split the job.")
    return [
        MediaRequest(config.seed + index, {name: values[index // per_prompt] for name, values in columns.items()})
        for index in range(total)
    ]


def load_sources(config: DiffusionConfig) -> Sources:
    """Load the images that all results share."""
    images = tuple(map(load_image, config.source_images))
    mask = load_mask(config.mask_image) if config.mask_image else None
    control = load_image(config.control_image) if config.control_image else None
    if control and config.control_preprocessing_type.lower() == "canny":
        edges = require("cv2", "canny").Canny(np.asarray(control), 100, 200)
        control = Image.fromarray(edges).convert("RGB")
    for flag, image in {"--mask_image": mask, "--control_image": control}.items():
        if image and images and not _same_shape(image, images[0]):
            warn(f"{flag} is {_name(image.size)}, and is stretched over an image of {_name(images[0].size)}.")
    return Sources(images, mask, control)


def _same_shape(one: Image.Image, other: Image.Image) -> bool:
    return math.isclose(one.width / one.height, other.width / other.height, rel_tol=0.02)


def _name(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


class PipelineCaller:
    """Calls a pipeline for batches of requests."""

    def __init__(
        self, pipe: DiffusionPipeline, config: DiffusionConfig, sources: Sources, example: MediaRequest, few_sizes: bool
    ) -> None:
        """Refuse any setting, or input of the `example`, that this pipeline does not take.

        `few_sizes` says that each new size is expensive, as on a card.
        """
        self.pipe = pipe
        self.config = config
        self.sources = sources
        self.few_sizes = few_sizes
        for name in example.inputs:
            pipeline_settings.check_taken(pipe, name)
        self.settings = pipeline_settings.choose(pipe, config)
        self.size = (config.width, config.height) if config.height else None
        if self.size is None and sources.images and not source_images.follows_source(pipe):
            self.size = source_images.size_like(pipe, sources.images[0].size, few_sizes)
        self.escaper = PromptEscaper(pipe)
        self.compel_class = _compel_class(pipe) if config.use_compel else None

    def __call__(self, requests: list[MediaRequest], **kwargs: object) -> BaseOutput:
        columns = {name: [request.inputs[name] for request in requests] for name in requests[0].inputs}
        first_frames = columns.pop("image", None)
        inputs: dict[str, object] = {name: list(map(self.escaper, texts)) for name, texts in columns.items()}
        if self.compel_class:
            inputs = dict(self._weighted_embeddings(columns))
        if first_frames:  # such a video is made alone
            inputs |= self._first_frame_arguments(load_image(first_frames[0]))
        else:
            inputs |= source_images.arguments(self.pipe, self.sources, self.size, len(requests))
        step_caches.fit_to_call(self.config, self.pipe, self.settings)
        generators = [torch.Generator().manual_seed(request.seed) for request in requests]
        return pipelines.call(self.pipe, **inputs, **self.settings, **kwargs, generator=generators)

    def _first_frame_arguments(self, frame: Image.Image) -> dict[str, object]:
        """Unless the user gave a size, a video has its first frame's shape and the default size's area."""
        width, height = self.size or _WAN_SIZE
        if self.size is None or self.config.given_flags.isdisjoint({"height", "width"}):
            width, height = source_images.size_like(self.pipe, frame.size, self.few_sizes, width * height)
        return {"image": frame, "width": width, "height": height}

    def check_size(self, result: Image.Image) -> None:
        """Warn if the pipeline did not draw at the size that the user gave."""
        if self.config.height and self.size and result.size != self.size:
            warn(f"{type(self.pipe).__name__} draws {_name(result.size)} for --width and --height {_name(self.size)}.")

    @torch.no_grad()
    def _weighted_embeddings(self, texts: dict[str, list[str]]) -> dict[str, Tensor]:
        """Encode weighted prompts with compel, and return the embeddings under the pipeline's argument names."""
        assert self.compel_class is not None
        compel = self.compel_class(self.pipe)
        if not accepts(self.pipe.__call__, "prompt_2"):
            # Given no negative prompt, Stable Diffusion would make one as long as a long prompt, and fail.
            encoded = compel(texts["prompt"], texts.get("negative_prompt", [""] * len(texts["prompt"])))
        else:
            main_is_second = accepts(self.pipe.__call__, "true_cfg_scale")  # Flux's T5
            arguments = []
            for name in ("prompt", "negative_prompt"):
                first = texts.get(name)
                second = texts.get(f"{name}_2", first)
                arguments += [second, first] if main_is_second else [first, second]
            encoded = compel(*arguments)
        embeddings = {name: getattr(encoded, attribute) for name, attribute in _COMPEL_OUTPUTS.items()}
        return {name: value for name, value in embeddings.items() if value is not None}


def _compel_class(pipe: DiffusionPipeline) -> type:
    if (name := pipelines.spec_of(pipe).compel) is None or pipe.text_encoder is None:
        raise OptimumExtError("--use_compel is for Stable Diffusion, SDXL's base model and Flux.")
    return getattr(require("compel", "compel"), name)
