"""Small calls of the pipelines that edit images. Left to themselves, they would scale every source to a megapixel."""

import contextlib
import sys
from unittest import mock

import checkpoints
import diffusers as D
from PIL import Image

from optimum_ext.io.images import SAMPLE_IMAGE

PHOTO = Image.open(SAMPLE_IMAGE).resize((96, 64))
OTHER = PHOTO.rotate(90).resize((64, 64))
MASK = Image.linear_gradient("L").resize(PHOTO.size)
SIZE = {"height": 64, "width": 96}
KONTEXT = {"image": PHOTO, **SIZE, "max_area": 64 * 96, "_auto_resize": False}
CALLS = {  # by the name in `checkpoints`: the pipeline's class, and its options
    "kontext": ("FluxKontextPipeline", KONTEXT),
    "flux_fill": ("FluxFillPipeline", {"image": PHOTO, "mask_image": MASK, "height": 16, "width": 24}),
    "qwen_edit": ("QwenImageEditPipeline", {"image": PHOTO, **SIZE}),
    "qwen_edit_plus": ("QwenImageEditPlusPipeline", {"image": [PHOTO, OTHER], **SIZE}),
    "klein": ("Flux2KleinPipeline", {"image": [PHOTO, OTHER], **SIZE, "max_sequence_length": 24}),
    "flux2": ("Flux2Pipeline", {"image": PHOTO, **SIZE, "max_sequence_length": 24}),
    "z_image": ("ZImagePipeline", {}),
}
OPTIONS = {name: options for name, (class_name, options) in CALLS.items() if class_name in dir(D)}


@contextlib.contextmanager
def small_sources():
    """Have Qwen-Image-Edit scale its sources to the photograph's area."""
    with contextlib.ExitStack() as stack:
        for name in dir(D):
            if name.startswith("QwenImageEdit") and name.endswith("Pipeline") and "Modular" not in name:
                module = sys.modules[getattr(D, name).__module__]
                real = module.calculate_dimensions
                small = lambda area, ratio, real=real: real(64 * 96, ratio)  # noqa: E731
                stack.enter_context(mock.patch.object(module, "calculate_dimensions", small))
        yield


def build(name):
    return getattr(checkpoints, name)()
