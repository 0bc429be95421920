"""Images from files, folders and URLs, as upright 8-bit RGB."""

import http.client
import io
import os
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..errors import OptimumExtError

SAMPLE_IMAGE = Path(__file__).parent.parent / "data" / "cat.jpg"
SUFFIXES = frozenset(".avif .bmp .gif .jfif .jp2 .jpeg .jpg .pbm .pgm .png .ppm .tif .tiff .webp".split())  # noqa: SIM905
MAX_PIXELS = 80_000_000
MAX_BYTES = 256 << 20
_TIMEOUT = 30  # seconds of silence from a server


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def images_in(folder: Path) -> list[Path]:
    """The images in a folder and below it, sorted. Hidden and stray files are passed over."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not path.is_dir()
    )


def expand_folders(sources: list[str]) -> list[str]:
    """`sources`, with each folder replaced by its images."""
    found = []
    for source in sources:
        if not is_url(source) and not os.path.exists(source):
            raise OptimumExtError(f"There is no image or folder {source}.")
        if is_url(source) or not Path(source).is_dir():
            found.append(source)
        elif inside := images_in(Path(source)):
            found += map(str, inside)
        else:
            raise OptimumExtError(f"The folder {source} holds no images.")
    return found


def read_image(source: str) -> bytes:
    try:
        if is_url(source):
            address = urllib.parse.quote(source, safe="%/:=&?~#+!$,;'@()*[]")
            request = urllib.request.Request(address, headers={"User-Agent": "optimum-ext"})
            with urllib.request.urlopen(request, timeout=_TIMEOUT) as reply:
                data = reply.read(MAX_BYTES + 1)
        else:
            with open(source, "rb") as file:
                data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise OptimumExtError(
            f"Cannot read the image {source}: {getattr(error, 'strerror', None) or error}."
        ) from error
    if len(data) > MAX_BYTES:
        raise OptimumExtError(f"The image {source} is larger than the limit of {MAX_BYTES >> 20} MiB.")
    return data


def load_image(source: str | Path) -> Image.Image:
    return decode_image(read_image(str(source)), source)


def decode_image(data: bytes, source: str | Path) -> Image.Image:
    too_large = OptimumExtError(f"The image {source} has more than {MAX_PIXELS:,} pixels. Scale it down.")
    try:
        image = Image.open(io.BytesIO(data))
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        return to_rgb(image)
    except Image.DecompressionBombError as error:
        raise too_large from error
    except Image.UnidentifiedImageError as error:
        raise OptimumExtError(f"The file {source} is not an image in a known format.") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise OptimumExtError(f"The image {source} is damaged: {error}.") from error


def to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        top = values.max()
        white = 65535 if image.mode.startswith("I;16") or top > 255 else 1 if image.mode == "F" and top <= 1 else 255
        image = Image.fromarray((values * (255 / max(white, top))).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # what is see-through shows white, as in a viewer
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
