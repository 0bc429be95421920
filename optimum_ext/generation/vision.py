"""Encoding image tiles into a pool of features on the device, from which prompts gather."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..backends.base import additive
from ..compat import Module
from ..graphs.buckets import power_of_two
from ..graphs.cache import GraphCache, State
from ..models.llava import selected_depths
from .images import Tile, tile_tokens

_FEWEST_TILES, _MOST_KEPT_TILES = 16, 256


class Vision:
    """With a `budget` in bytes the pool also remembers tiles by content, so that none is encoded twice."""

    def __init__(self, body: Module, graphs: GraphCache, budget: int) -> None:
        self.body, self.graphs, self.tokens = body, graphs, tile_tokens(body.config)
        weight = body.get_input_embeddings().weight
        self.kept = min(budget // (self.tokens * weight[0].nbytes), _MOST_KEPT_TILES)
        self.kept_bytes = self.kept * self.tokens * weight[0].nbytes
        self.known: OrderedDict[bytes, int] = OrderedDict()  # digest: slot, least recently used first
        self.encoded = 0
        self.pool = self.allocate(max(self.kept, _FEWEST_TILES))

    def allocate(self, slots: int) -> State:
        weight = self.body.get_input_embeddings().weight
        self.known.clear()
        self.slots = slots
        return State(("pool", slots), {"features": weight.new_empty(slots * self.tokens, weight.shape[1])})

    def grow(self, slots: int) -> None:
        self.graphs.forget(self.pool)
        self.pool = self.allocate(slots)

    def place(self, tiles: list[Tile]) -> list[int]:
        """Make sure that the pool holds these tiles' features, and return each one's slot."""
        if len(tiles) > self.slots:
            self.grow(power_of_two(len(tiles)))
        if not self.kept:
            self._encode_all(list(enumerate(tiles)))
            return list(range(len(tiles)))
        wanted = {tile.digest: tile for tile in tiles}
        for digest in wanted.keys() & self.known.keys():
            self.known.move_to_end(digest)
        missing = [digest for digest in wanted if digest not in self.known]
        while len(self.known) + len(missing) > self.slots:
            self.known.popitem(last=False)
        free = sorted(set(range(self.slots)) - set(self.known.values()))
        self._encode_all([(slot, wanted[digest]) for slot, digest in zip(free, missing, strict=False)])
        self.known.update(zip(missing, free, strict=False))
        return [self.known[tile.digest] for tile in tiles]

    def _encode_all(self, work: list[tuple[int, Tile]]) -> None:
        dtype = self.pool.tensors["features"].dtype
        while work:
            count = next(size for size in self.graphs.backend.tile_batches if size <= len(work))
            slots, tiles = zip(*work[:count], strict=True)
            work = work[count:]
            inputs: dict[str, Any] = {"pixels": torch.stack([tile.pixels for tile in tiles]).to(dtype)}
            if tiles[0].positions is not None:
                inputs["positions"] = positions = torch.stack([tile.positions for tile in tiles])
                if any(tile.mask is not None for tile in tiles):
                    whole = torch.ones_like(positions[0], dtype=torch.bool)
                    keep = torch.stack([whole if tile.mask is None else tile.mask for tile in tiles])
                    inputs["mask"] = additive(keep[:, None, None], dtype)
            places = (torch.tensor(slots)[:, None] * self.tokens + torch.arange(self.tokens)).flatten()
            self.graphs.run(self.encode, inputs, places, states=(self.pool,))
            self.graphs.backend.step()
            self.encoded += count

    def encode(self, pool: dict[str, Tensor], inputs: dict[str, Tensor], places: Tensor) -> None:
        features = self._idefics(**inputs) if "positions" in inputs else self._llava(**inputs)
        pool["features"].index_copy_(0, places, features.flatten(0, 1))

    def _idefics(self, pixels: Tensor, positions: Tensor, mask: Tensor | None = None) -> Tensor:
        tower = self.body.vision_model
        hidden = tower.embeddings.patch_embedding(pixels).flatten(2).transpose(1, 2)
        hidden = hidden.contiguous() + tower.embeddings.position_embedding(positions)
        for layer in tower.encoder.layers:
            hidden = compat.run_encoder_layer(layer, hidden, mask)
        return self.body.connector(tower.post_layernorm(hidden))

    def _llava(self, pixels: Tensor) -> Tensor:
        tower, depths = compat.tower_body(self.body.vision_tower), selected_depths(self.body)
        hidden = tower.embeddings(pixels)
        if hasattr(tower, "pre_layrnorm"):
            hidden = tower.pre_layrnorm(hidden)
        read = {0: hidden} if 0 in depths else {}
        for depth in range(1, max(depths) + 1):
            hidden = compat.run_encoder_layer(tower.encoder.layers[depth - 1], hidden, None)
            if depth in depths:
                read[depth] = hidden
        features = read[depths[0]] if len(depths) == 1 else torch.cat([read[depth] for depth in depths], -1)
        return self.body.multi_modal_projector(features[:, -self.tokens :])
