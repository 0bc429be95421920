"""Read the masks for inpainting. A pipeline takes one that is white where the image is to be repainted."""

import numpy as np
from PIL import Image, ImageOps

from ..errors import OptimumExtError, warn
from . import images

_DARK = 32  # of 255: what is darker counts as black
_HALF = 128  # where the pipelines cut a mask into black and white


def load_mask(source: str) -> Image.Image:
    """Read a mask file or URL, in which white marks what to repaint and transparency marks nothing."""
    name = images.display_name(source)
    layer = images.decode_image(images.read_image(source), name, convert=images.to_rgba)
    is_visible = np.asarray(layer.getchannel("A")) >= _HALF
    greys = np.asarray(layer.convert("L"))[is_visible]
    background = "black"
    if is_visible.any() and not is_visible.all():
        if greys.max() < _DARK:
            warn(f"The mask {name} has only black and transparency, so its transparent part is repainted.")
            background = "white"
        elif np.mean((greys >= _DARK) & (greys < images.LIGHT)) > 0.5:
            raise OptimumExtError(f"The mask {name} has colours beside transparency. Paint what is to change in white.")
    mask = images.on_background(layer, background)
    if is_blank(mask):
        warn(f"The mask {name} has nothing white, so nothing is repainted.")
    return mask


def is_blank(mask: Image.Image) -> bool:
    return bool(np.asarray(mask.convert("L")).max() < _HALF)


def from_transparency(layer: Image.Image) -> Image.Image:
    """Read an RGBA mask as OpenAI does: its transparent pixels are repainted, and its colours mean nothing."""
    return ImageOps.invert(layer.getchannel("A"))
