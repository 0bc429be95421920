"""What a family's file is made of. Each part is the seam between a kind of model and one of the loops."""

from .decoder import Decoder
from .denoiser import Denoiser
from .family import Family, Pipeline
from .tower import Tower
from .vision import SEPARATOR, Image, Tile, Vision

__all__ = ["SEPARATOR", "Decoder", "Denoiser", "Family", "Image", "Pipeline", "Tile", "Tower", "Vision"]
