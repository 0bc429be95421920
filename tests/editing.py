"""What the tests of editing share, for the commands and the server."""

import checkpoints
import diffusers as D
import numpy as np
import pytest
import torch
from PIL import Image

from optimum_ext.io.images import SAMPLE_IMAGE

_CLASSES = {
    "qwen_edit_plus": "QwenImageEditPlusPipeline",
    "flux2": "Flux2Pipeline",
    "klein": "Flux2KleinPipeline",
    "z_image": "ZImagePipeline",
}


def skip_unless_installed(*names):
    """Takes the names of pipeline classes, or of their builders in `checkpoints`."""
    for name in names:
        kind = _CLASSES.get(name, name)
        if kind.endswith("Pipeline") and not hasattr(D, kind):
            pytest.skip(f"this diffusers has no {kind}")


def photograph(width=192, height=96):
    return Image.open(SAMPLE_IMAGE).resize((width, height))


def strokes(size, colour="white", rest=(0, 0, 0, 0)):
    """An RGBA layer with a box on its left."""
    layer = Image.new("RGBA", size, rest)
    layer.paste(colour, (size[0] // 6, size[1] // 3, size[0] // 2, size[1]))
    return layer


def plain_mask(size):
    return strokes(size, rest="black").convert("RGB")


def stock_pipeline(family, kind=None):
    skip_unless_installed(family, kind or family)
    pipe = getattr(checkpoints, family)()
    if kind:
        taken, _ = D.DiffusionPipeline._get_signature_keys(getattr(D, kind))
        pipe = getattr(D, kind)(**{name: pipe.components.get(name) for name in taken})
    pipe.set_progress_bar_config(disable=True)
    return pipe


def stock_image(pipe, seed=42, **options):
    options = {"prompt": "a hat", "num_inference_steps": 2, **options}
    return pipe(**options, generator=torch.Generator().manual_seed(seed)).images[0]


def alike(one, other):
    return one.size == other.size and np.abs(np.asarray(one, int) - np.asarray(other, int)).max() <= 1
