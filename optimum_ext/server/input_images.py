"""Read a request's images and videos: from `data:` URLs, or from the hosts that the operator lists, never a path."""

import asyncio
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

from PIL.Image import Image

from ..errors import OptimumExtError
from ..io import downloads, images, videos
from ..io.videos import Video
from .config import ServeConfig
from .protocol import ApiError, ImageUrl

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # OpenAI's; some of Pillow's others start programs
_MAX_ASPECT = 200  # a processor that scales the short side up would make a narrower strip huge
_LOW_DETAIL_SIDE = 512  # pixels, as OpenAI has it
_MAX_DOWNLOADS = 512  # threads, with those that are still connecting for a client that has gone
_DECODING_SECONDS = 60  # for a request's videos together. A small file can hold hours of large frames


class ImageFile(NamedTuple):
    data: bytes
    is_low_detail: bool
    convert: Callable[[Image], Image] = images.to_rgb


class Files(NamedTuple):
    """The undecoded bytes of a request's images and videos."""

    images: list[ImageFile]
    videos: list[bytes]


async def read(image_urls: list[ImageUrl], video_urls: list[str], config: ServeConfig) -> Files:
    """Read images and videos. A video counts as one image."""
    if (count := len(image_urls) + len(video_urls)) > config.max_images:
        kinds = "images and videos" if video_urls else "images"
        raise ApiError(f"{count} {kinds} are past the limit of {config.max_images}.")
    return Files(
        [
            ImageFile(await _read_one(image.url, f"image {number}", config), image.detail == "low")
            for number, image in enumerate(image_urls, 1)
        ],
        [await _read_one(url, f"video {number}", config) for number, url in enumerate(video_urls, 1)],
    )


def _check_host(url: str, config: ServeConfig) -> None:
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    host = f"[{parts.hostname}]" if ":" in str(parts.hostname) else str(parts.hostname)
    is_listed = {host, f"{host}:{port}"} & set(config.allowed_image_hosts)
    if not is_listed or "@" in parts.netloc or "\\" in parts.netloc:
        raise ValueError("its host is not among the server's --allowed_image_hosts. Send it as a data: URL")


async def _fetch(url: str, config: ServeConfig) -> bytes:
    """Download a file from an allowed host, and stop if the request is cancelled."""
    _check_host(url, config)
    if downloads.num_running() >= _MAX_DOWNLOADS:
        raise ApiError("Too many downloads are under way. Try again soon.", status=429, code="rate_limit_exceeded")
    download = downloads.Download(url, config.max_body_bytes, lambda address: _check_host(address, config))
    try:
        return await asyncio.wait_for(asyncio.wrap_future(download.result), downloads.DEADLINE_SECONDS)
    except asyncio.TimeoutError:
        raise OSError(f"it took more than {downloads.DEADLINE_SECONDS} seconds") from None
    finally:
        download.cancel()


async def _read_one(url: str, name: str, config: ServeConfig) -> bytes:
    if not downloads.is_url(url):
        raise ApiError(f"{name.capitalize()} must be a data: URL, or an http URL of a host that the server lists.")
    try:
        data = downloads.read(url, config.max_body_bytes) if downloads.is_data_url(url) else await _fetch(url, config)
    except (OSError, ValueError) as error:
        raise ApiError(f"Cannot read {name}: {error}.") from error
    if len(data) > config.max_body_bytes:
        raise ApiError(f"{name.capitalize()} is past the limit of {config.max_body_bytes:,} bytes.", status=413)
    return data


def count_pixels(files: Files, config: ServeConfig) -> int:
    """Return a request's share of the budget for decoding, from its images' headers. A video takes half of it."""
    pixels = sum(images.declared_pixels(file.data, _FORMATS) for file in files.images)
    return min(pixels + (config.max_pixels // 2 if files.videos else 0), config.max_pixels)


def decode(files: list[ImageFile], config: ServeConfig) -> Iterator[Image]:
    """Decode the images, within one budget of pixels for the whole request."""
    pixels_left = config.max_pixels
    for number, (data, is_low_detail, convert) in enumerate(files, 1):
        try:
            image = images.decode_image(data, f"in place {number}", pixels_left, _FORMATS, convert)
        except OptimumExtError as error:
            limits = f"A request may have {config.max_pixels:,} pixels in all, as {', '.join(_FORMATS)}."
            raise ApiError(f"{error} {limits}") from error
        if max(image.size) > _MAX_ASPECT * min(image.size):
            raise ApiError(f"One side of image {number} is more than {_MAX_ASPECT} times the other.")
        pixels_left -= image.width * image.height
        if is_low_detail:
            image.thumbnail((_LOW_DETAIL_SIDE, _LOW_DETAIL_SIDE))
        yield image


def open_media(files: Files, config: ServeConfig) -> list[Image | Video]:
    """Decode the images and open the videos. A video takes one frame's pixels, as no more are held at full size."""
    decoded = list(decode(files.images, config))
    pixels_left = config.max_pixels - sum(image.width * image.height for image in decoded)
    deadline = time.monotonic() + _DECODING_SECONDS
    opened = []
    for number, data in enumerate(files.videos, 1):
        opened.append(videos.from_bytes(data, f"in place {number}", pixels_left, deadline))
        pixels_left -= opened[-1].frame_pixels
    return [*decoded, *opened]
