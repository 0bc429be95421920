"""Decode an edit's images and mask, and choose its size."""

from diffusers import DiffusionPipeline
from PIL.Image import Image

from ...io import images, masks
from ...loading import source_images
from ...loading.source_images import Size, Sources
from .. import input_images
from ..config import ServeConfig
from ..protocol import ApiError
from .image_request import MAX_SIDE, ImageEditRequest

_MAX_ASPECT = 8  # as Flux 2 has it


def files_of(body: ImageEditRequest) -> input_images.Files:
    """Return the images, and after them the mask."""
    files = [input_images.ImageFile(data, is_low_detail=False) for data in body.image]
    if body.mask:
        files.append(input_images.ImageFile(body.mask, is_low_detail=False, convert=images.to_rgba))
    return input_images.Files(files, [])


def decode(body: ImageEditRequest, config: ServeConfig) -> Sources:
    decoded = list(input_images.decode(files_of(body).images, config))
    mask = _mask(decoded.pop(), decoded[0].size) if body.mask else None
    if any(max(image.size) > _MAX_ASPECT * min(image.size) for image in decoded):
        raise ApiError(f"One side of an image is more than {_MAX_ASPECT} times the other.", "image")
    return Sources(tuple(decoded), mask)


def _mask(layer: Image, image_size: Size) -> Image:
    if layer.size != image_size:
        raise ApiError(f"mask must have the size of the first image, {image_size[0]}x{image_size[1]}.", "mask")
    mask = masks.from_transparency(layer)
    if masks.is_blank(mask):
        raise ApiError("mask has no transparent pixels, which are those that are repainted.", "mask")
    return mask


def default_size(pipe: DiffusionPipeline, source: Size, config: ServeConfig, few_sizes: bool) -> Size | None:
    """Return the size for a request that names none, or None if the pipeline's own choice will do."""
    if config.image_sizes:
        return source_images.nearest_shape(config.image_sizes, source)
    if few_sizes or not source_images.follows_source(pipe):
        return source_images.size_like(pipe, source, few_sizes)
    if source_images.scales_sources(pipe):
        return None
    multiple = source_images.side_multiple(pipe)
    scale = min(1, MAX_SIDE / max(source))
    width, height = (max(multiple, int(side * scale) // multiple * multiple) for side in source)
    return width, height


def scaled(
    pipe: DiffusionPipeline, sources: Sources, size: Size | None, config: ServeConfig, few_sizes: bool
) -> Sources:
    """Scale the images that have the result's size. With `few_sizes`, scale the others to one of those too."""

    def scale_reference(image: Image) -> Image:
        return source_images.resized(image, default_size(pipe, image.size, config, True)) if few_sizes else image

    if source_images.only_reads(pipe):
        return Sources(tuple(map(scale_reference, sources.images)))
    canvas, *references = sources.images
    mask = source_images.resized(sources.mask, size) if sources.mask else None
    return Sources((source_images.resized(canvas, size), *map(scale_reference, references)), mask)


def count_bytes(sources: Sources) -> int:
    """Return the memory of decoded images, for which Pillow takes up to four bytes a pixel."""
    return sum(4 * image.width * image.height for image in (*sources.images, sources.mask) if image)
