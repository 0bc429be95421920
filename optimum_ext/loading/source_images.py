"""Hand a pipeline the images that it starts from, and choose a size that keeps their shape."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from diffusers import DiffusionPipeline
from PIL.Image import Image, Resampling

from .. import compat
from ..compat import accepts
from ..errors import OptimumExtError
from .pipelines import spec_of

Size = tuple[int, int]  # width and height
_USUAL_SIDE = 1024
_LANDSCAPES = (1, 4 / 3, 3 / 2, 16 / 9, 2, 3)
_COMMON_RATIOS = (*_LANDSCAPES, *(1 / ratio for ratio in _LANDSCAPES[1:]))


@dataclass(frozen=True)
class Sources:
    """The images that one result is made from."""

    images: tuple[Image, ...] = ()
    mask: Image | None = None  # white where the first image is to be repainted
    control: Image | None = None


def max_sources(pipeline_class: type[DiffusionPipeline], has_mask: bool) -> float:
    """Return how many images one result can be made from."""
    if has_mask:
        return 2 if accepts(pipeline_class.__call__, "image_reference") else 1
    return math.inf if spec_of(pipeline_class).joins_sources else 1


def only_reads(pipe: DiffusionPipeline) -> bool:
    """Whether a pipeline draws a new image beside its sources, which then need not have the result's size."""
    return spec_of(pipe).edits and not accepts(pipe.__call__, "mask_image")


def follows_source(pipe: DiffusionPipeline) -> bool:
    """Whether stock gives a result the shape of its source. The other pipelines squeeze it into a square."""
    return spec_of(pipe).follows_source or hasattr(pipe, "controlnet") or not accepts(pipe.__call__, "height")


def scales_sources(pipe: DiffusionPipeline) -> bool:
    """Whether stock brings a large source down to about a megapixel."""
    return spec_of(pipe).edits


def side_multiple(pipe: DiffusionPipeline) -> int:
    """Return the number of pixels that a result's sides must be a multiple of."""
    if hasattr(pipe, "unet"):
        return max(8, pipe.vae_scale_factor)
    scale = getattr(pipe, "vae_scale_factor_spatial", None) or pipe.vae_scale_factor
    return 2 * scale  # a token is two latents wide


def default_side(pipe: DiffusionPipeline) -> int:
    """Return the side of the square that a pipeline draws when it is given no size."""
    latents = pipe.unet.config.sample_size if hasattr(pipe, "unet") else getattr(pipe, "default_sample_size", None)
    return latents * pipe.vae_scale_factor if latents else _USUAL_SIDE


def nearest_shape(sizes: Iterable[Size], source: Size) -> Size:
    """Return the first of the sizes whose aspect ratio is nearest to the source's."""
    return min(sizes, key=lambda size: abs(math.log(size[0] * source[1] / (size[1] * source[0]))))


def size_like(pipe: DiffusionPipeline, source: Size, few_sizes: bool, area: int | None = None) -> Size:
    """Return a size with the source's shape, and about the model's own number of pixels, or `area`.

    With `few_sizes` it is the nearest of the common shapes, for a device on which each new size is expensive.
    """
    if trained_sizes := compat.diffusers.trained_sizes(pipe):
        return nearest_shape(trained_sizes, source)
    area = area or default_side(pipe) ** 2
    ratios = _COMMON_RATIOS if few_sizes else [source[0] / source[1]]
    return nearest_shape([_with_ratio(ratio, area, side_multiple(pipe)) for ratio in ratios], source)


def _with_ratio(ratio: float, area: int, multiple: int) -> Size:
    elongation = max(ratio, 1 / ratio)
    short_side = multiple * max(1, round(math.sqrt(area / elongation) / multiple))
    long_side = multiple * round(short_side * elongation / multiple)
    return (long_side, short_side) if ratio > 1 else (short_side, long_side)


def resized(image: Image, size: Size | None) -> Image:
    """Scale an image with the filter that diffusers uses."""
    return image.resize(size, Resampling.LANCZOS) if size and size != image.size else image


def arguments(pipe: DiffusionPipeline, sources: Sources, size: Size | None, batch_size: int = 1) -> dict[str, object]:
    """Return the pipeline's arguments for results of one size, or of stock's choice, that share these sources."""
    spec = spec_of(pipe)
    given = _size_arguments(pipe, size)
    if spec.edits:
        _check_sides(pipe, sources, size)
    if not sources.images:
        images = {"image": sources.control}
    elif not only_reads(pipe):
        # Several pipelines take the size from these images, whatever height and width they are given.
        canvas = {"image": sources.images[0], "mask_image": sources.mask, "control_image": sources.control}
        images = {name: resized(image, size or sources.images[0].size) for name, image in canvas.items() if image}
        reference = sources.images[1] if len(sources.images) > 1 else None
        if size and (trained_sizes := compat.diffusers.trained_sizes(pipe)):
            given[compat.diffusers.RESIZES_SOURCES] = False  # which leaves the reference unscaled too
            if reference:
                reference = resized(reference, nearest_shape(trained_sizes, reference.size))
        if reference:
            given["image_reference"] = reference
    elif spec.joins_sources:
        return given | {"image": list(sources.images)}
    else:
        images = {"image": sources.images[0]}
    return given | {name: [image] * batch_size if batch_size > 1 else image for name, image in images.items() if image}


def _check_sides(pipe: DiffusionPipeline, sources: Sources, size: Size | None) -> None:
    """Refuse a result or a source that is narrower than one token. The editing pipelines round it to nothing."""
    token = side_multiple(pipe)
    unscaled = sources.images[1:] if size and not only_reads(pipe) else sources.images
    for noun, sides in [("size", size), *(("image", image.size) for image in unscaled)]:
        if sides and min(sides) < token:
            raise OptimumExtError(
                f"The {noun} {sides[0]}x{sides[1]} is too small for {type(pipe).__name__}. "
                f"Each side needs at least {token} pixels."
            )


def _size_arguments(pipe: DiffusionPipeline, size: Size | None) -> dict[str, object]:
    if size is None or not accepts(pipe.__call__, "height"):
        return {}
    width, height = size
    given: dict[str, object] = {"width": width, "height": height}
    if accepts(pipe.__call__, "max_area"):  # Kontext scales every size to this area
        given["max_area"] = width * height
    return given
