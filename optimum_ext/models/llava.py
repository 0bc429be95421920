"""LLaVA: any known tower, a projector, and any known decoder. It has no layers of its own to patch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import compat, models
from ..errors import Uncovered
from .base import Family, Image, Tile, Vision


class Llava(Vision):
    input_names: tuple[str, ...] = ("pixel_values", "image_sizes")

    def __init__(self, body: PreTrainedModel) -> None:
        super().__init__(body)
        module = compat.tower_body(body.vision_tower)
        if (tower := models.tower_of(module)) is None:
            raise Uncovered(f"its vision tower is a {type(module).__name__}")
        self.tower = tower

    @property
    def layers(self) -> list[nn.Module]:
        return self.tower.layers

    @property
    def side(self) -> int:
        """Of a tile, in patches."""
        return self.config.vision_config.image_size // self.config.vision_config.patch_size

    @property
    def tile_tokens(self) -> int:
        dropped = self.config.vision_feature_select_strategy == "default"
        return self.side**2 + self.tower.class_tokens - dropped

    @property
    def depths(self) -> list[int]:
        """After how many vision layers the features are read."""
        chosen = self.config.vision_feature_layer
        return [range(len(self.tower.layers) + 1)[layer] for layer in ([chosen] if isinstance(chosen, int) else chosen)]

    def tile(self, pixels: Tensor) -> Tile:
        size = self.config.vision_config.image_size
        if pixels.shape[1:] != (size, size):
            raise Uncovered("its images are not of the vision tower's size")
        return Tile({"pixels": pixels}, self.tile_tokens)

    def plan(self, inputs: Mapping[str, Any]) -> list[Image]:
        return [Image.whole(self.tile(pixels)) for pixels in inputs["pixel_values"]]

    def blank_tiles(self, max_tokens: int) -> list[Tile]:
        tower = self.config.vision_config
        return [self.tile(torch.zeros(tower.num_channels, tower.image_size, tower.image_size))]

    def encode(self, pixels: Tensor) -> Tensor:
        states = self.tower.hidden_states(pixels, self.depths)
        features = states[0] if len(states) == 1 else torch.cat(states, -1)
        return self.body.multi_modal_projector(features[:, -self.tile_tokens :])

    def unread_modules(self) -> list[nn.Module]:
        return self.tower.parts_after(max(self.depths))


FAMILY = Family(names=("LLaVA",), visions={"LlavaModel": Llava})
