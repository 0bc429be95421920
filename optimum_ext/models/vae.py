"""The two halves of diffusers' image autoencoders."""

from .base import Denoiser, Family

FAMILY = Family(denoisers={"Encoder": Denoiser, "Decoder": Denoiser})
