"""The seam between a diffusion pipeline's networks and their graphs."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

if TYPE_CHECKING:
    from diffusers import ModelMixin

KeysAndValues = list[tuple[Tensor, Tensor]]


class Denoiser:
    """A denoiser, or another network that a pipeline calls in one piece, such as half of a VAE."""

    tensor_arguments: tuple[str, ...] = ("timestep",)  # numbers passed as tensors, so that no graph freezes them
    ends_step = True  # whether a lazy device should launch its work afterwards

    def __init__(self, module: "ModelMixin") -> None:
        self.module = module

    @property
    def layers(self) -> list[nn.Module]:
        """Its repeated blocks, of which one is compiled. With none, it is compiled whole."""
        return []

    def cross_attentions(self) -> list[nn.Module]:
        """The layers whose keys and values depend on the prompt alone."""
        return []

    def project(self, text: Tensor) -> KeysAndValues:
        """Those layers' keys and values."""
        return []
