"""What a family's file is made of. Each part is the seam between a kind of model and one of the loops."""

from .any_size import AnySize
from .decoder import Decoder
from .denoiser import Denoiser
from .family import Family, Pipeline
from .squares import Squares
from .tower import Tower
from .vision import SEPARATOR, Image, Tile, Vision

__all__ = [
    "SEPARATOR",
    "AnySize",
    "Decoder",
    "Denoiser",
    "Family",
    "Image",
    "Pipeline",
    "Squares",
    "Tile",
    "Tower",
    "Vision",
]
