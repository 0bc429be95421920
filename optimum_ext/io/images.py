"""Load images from files and URLs, as upright 8-bit RGB."""

import base64
import contextlib
import importlib.util
import io
import itertools
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from ..errors import OptimumExtError
from . import downloads

SAMPLE_IMAGE = Path(__file__).parent.parent / "data" / "cat.jpg"
MAX_PIXELS = 80_000_000
MAX_BYTES = 256 << 20
LIGHT = 224  # of 255: what is lighter counts as white
PDF_HEADER_BYTES = 1024  # a PDF's signature may follow other bytes, up to this many
DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError, struct.error)
_ANIMATED_FORMATS = (
    "GIF",
    "PNG",
    "WEBP",
    "AVIF",
    "FLI",
)  # in others, further frames are layers, previews or depth maps
_ONLY_AS_PAGES = "Save its pages as images, or give the file to image-to-text as a row's only image."
_AS_A_VIDEO = "A model that takes videos reads it from --video_path, a video column or a video_url."
_TIFF_SUBFILE_TYPE = 254
_TIFF_PREVIEW_OR_MASK = 0b101

if importlib.util.find_spec("pillow_heif"):
    importlib.import_module("pillow_heif").register_heif_opener()


def display_name(source: str | Path) -> str:
    """Return a source's name for messages. A `data:` URL is cut short."""
    return f"{str(source)[:40]}..." if downloads.is_data_url(str(source)) else str(source)


def read_image(source: str) -> bytes:
    """Return the undecoded bytes of an image file or URL."""
    try:
        if downloads.is_url(source):
            data = downloads.read(source, MAX_BYTES)
        else:
            with open(source, "rb") as file:
                data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OptimumExtError(f"Cannot read the image {display_name(source)}: {cause}.") from error
    if len(data) > MAX_BYTES:
        raise OptimumExtError(f"The image {display_name(source)} is larger than the limit of {MAX_BYTES >> 20} MiB.")
    return data


def load_image(source: str | Path) -> Image.Image:
    """Read and decode an image file or URL."""
    return decode_image(read_image(str(source)), display_name(source))


def decode_image(
    data: bytes,
    source: str | Path,
    max_pixels: int = MAX_PIXELS,
    formats: tuple[str, ...] | None = None,
    convert: Callable[[Image.Image], Image.Image] | None = None,
) -> Image.Image:
    """Decode an image's bytes. `source` names it in errors, and `formats` limits the decoders that are tried.

    `convert` takes the place of `to_rgb`. An animation or a document is refused, since one image could not stand
    for all of it.
    """
    too_large = OptimumExtError(f"The image {source} has more than {max_pixels:,} pixels. Scale it down.")
    try:
        image = Image.open(io.BytesIO(data), formats=formats)
        if image.width * image.height > max_pixels:
            raise too_large
        _check_single_frame(image, source)
        return (convert or to_rgb)(image)
    except Image.DecompressionBombError as error:
        raise too_large from error
    except Image.UnidentifiedImageError as error:
        if data[4:11] in (b"ftyphei", b"ftypmif") and "HEIF" not in Image.OPEN:
            raise OptimumExtError(f"The image {source} is HEIC. Install optimum-ext's 'heic' extra.") from error
        if is_pdf(data):
            raise OptimumExtError(f"The file {source} is a PDF. {_ONLY_AS_PAGES}") from error
        if data[4:11] in (b"ftypiso", b"ftypmp4", b"ftypqt ") or data.startswith(b"\x1aE\xdf\xa3"):  # MP4, WebM
            raise OptimumExtError(f"The file {source} is a video, and not an image. {_AS_A_VIDEO}") from error
        raise OptimumExtError(f"The file {source} is not an image in a known format.") from error
    except DECODING_ERRORS as error:
        raise OptimumExtError(f"The image {source} is damaged: {error}.") from error


def declared_pixels(data: bytes, formats: tuple[str, ...] | None = None) -> int:
    """Return the pixels that an image's header declares, or 0 for a file that decoding will refuse."""
    try:
        image = Image.open(io.BytesIO(data), formats=formats)
    except (Image.DecompressionBombError, *DECODING_ERRORS):
        return 0
    return image.width * image.height


def _check_single_frame(image: Image.Image, source: str | Path) -> None:
    if image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False):
        remedy = _AS_A_VIDEO if image.format == "GIF" else "Save the frame you want, or save it as a GIF or an MP4."
        raise OptimumExtError(f"The image {source} is animated. {remedy}")
    if image.format == "TIFF":
        if 2 in tiff_pages(image):
            raise OptimumExtError(f"The image {source} is a TIFF of several pages. {_ONLY_AS_PAGES}")
        image.seek(0)


def tiff_pages(image: Image.Image) -> Iterator[int]:
    """Move to each page of a TIFF in turn, and yield its number from 1. Previews and masks are not pages."""
    numbers = itertools.count(1)
    for frame in ImageSequence.Iterator(image):
        if not frame.getexif().get(_TIFF_SUBFILE_TYPE, 0) & _TIFF_PREVIEW_OR_MASK:
            yield next(numbers)


def is_pdf(data: bytes) -> bool:
    """Return whether a file that starts with these bytes is a PDF. Only text may come before its signature."""
    before, signature, _ = data[:PDF_HEADER_BYTES].partition(b"%PDF-")
    return bool(signature) and b"\0" not in before


def to_base64(image: Image.Image, image_format: str = "png") -> str:
    file = io.BytesIO()
    image.save(file, image_format, quality=100)
    return base64.b64encode(file.getvalue()).decode()


def to_rgb(image: Image.Image) -> Image.Image:
    """Return the image upright and in 8-bit RGB. Transparency is white, or black if all the rest is white."""
    image = _upright_in_8_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = image.convert("RGBA")
    histogram = layer.convert("L").histogram(mask=layer.getchannel("A"))  # of the pixels that show at all
    would_vanish = any(histogram) and not any(histogram[:LIGHT])
    return on_background(layer, "black" if would_vanish else "white")


def to_rgba(image: Image.Image) -> Image.Image:
    """Return the image upright and in 8-bit RGBA."""
    return _upright_in_8_bits(image).convert("RGBA")


def on_background(layer: Image.Image, colour: str) -> Image.Image:
    """Put an RGBA image on a plain background, and return it in RGB."""
    return Image.alpha_composite(Image.new("RGBA", layer.size, colour), layer).convert("RGB")


def _upright_in_8_bits(image: Image.Image) -> Image.Image:
    """Turn an image as its EXIF data says, and give it 8 bits a channel."""
    image.load()
    with contextlib.suppress(TypeError, ValueError, SyntaxError, struct.error):  # damaged EXIF data, on good pixels
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        return _scale_to_8_bits(image)
    return image


def _scale_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale a grey image of integers or floats to 0..255. Its mode and its largest value tell which value is white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    largest = values.max()
    if image.mode.startswith("I;16") or largest > 255:
        white = 65535
    elif image.mode == "F" and largest <= 1:
        white = 1
    else:
        white = 255
    scaled = values * (255 / max(white, largest))
    return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))
