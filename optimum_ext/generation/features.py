"""A pool of image features on the device, one row a token. The vision tower fills it, and prompts gather from it."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..graphs.buckets import power_of_two
from ..graphs.cache import GraphCache
from ..graphs.captured import State
from ..models.base import SEPARATOR, Tile, Vision
from .request import Counts
from .scheduler import Chunk

_TEXT = -1  # in an index: the token keeps its own embedding
_FEWEST_TOKENS, _MOST_KEPT_TOKENS = 8192, 65536


class Gather(NamedTuple):
    rows: Tensor  # [tokens, taps], of the pool
    weights: Tensor | None  # [tokens, taps], or None for one tap


class FeaturePool:
    """Within `max_bytes` it remembers tiles by their content, so that none is encoded twice. Row 0 is for padding."""

    def __init__(self, vision: Vision, graphs: GraphCache, max_bytes: int, counts: Counts) -> None:
        self.vision, self.graphs, self.counts = vision, graphs, counts
        self.embeddings = vision.text.get_input_embeddings().weight
        self.token_bytes = self.embeddings.shape[1] * self.embeddings.element_size()
        self.max_kept = min(max_bytes // self.token_bytes, _MOST_KEPT_TOKENS)
        self._allocate(max(self.max_kept, _FEWEST_TOKENS))

    def _allocate(self, num_tokens: int) -> None:
        self.num_tokens = num_tokens
        self.state = State(
            ("features", num_tokens), self.embeddings.new_empty(num_tokens + 1, self.embeddings.shape[1])
        )
        self.clear()

    def resize(self, num_tokens: int) -> None:
        self.graphs.forget(self.state)
        self._allocate(num_tokens)

    def clear(self) -> None:
        self.known: OrderedDict[Hashable, list[int]] = OrderedDict()  # a tile's rows; least recently used first
        self.free = list(range(self.num_tokens, 0, -1))

    @property
    def bytes_kept(self) -> int:
        return min(self.num_tokens - len(self.free), self.max_kept) * self.token_bytes

    def trim(self) -> None:
        """Call it when a prompt has been computed."""
        self._evict_until(max(self.num_tokens - self.max_kept, 0))

    def _evict_until(self, free_tokens: int) -> None:
        while len(self.free) < free_tokens:
            self.free += self.known.popitem(last=False)[1]

    def _key(self, tile: Tile) -> Hashable:
        return tile.digest if self.max_kept else tile

    def gather(self, chunk: Chunk | None, length: int) -> Gather:
        """Encode the images that a chunk reaches, and say where each of its `length` tokens finds its features."""
        taps = self.vision.taps
        index, weights = np.full((length, taps), _TEXT), np.zeros((length, taps), dtype=np.float32)
        if chunk is not None:
            prompt = chunk.request.prompt
            reached = [
                (image, places, inside)
                for image, places in zip(prompt.images, prompt.image_places, strict=True)
                if (inside := (chunk.start <= places) & (places < chunk.stop)).any()
            ]
            self._place([tile for image, _, _ in reached for tile in image.tiles])
            for image, places, inside in reached:
                rows = np.concatenate([self.known[self._key(tile)] for tile in image.tiles])
                own, at = image.index.numpy()[inside], places[inside] - chunk.start
                index[at] = np.where(own < 0, own, rows[own.clip(min=0)])
                weights[at] = np.eye(1, taps) if image.weights is None else image.weights.numpy()[inside]
        return Gather(torch.from_numpy(index), torch.from_numpy(weights) if taps > 1 else None)

    def _place(self, tiles: list[Tile]) -> None:
        wanted = {self._key(tile): tile for tile in tiles}
        if (total := sum(tile.tokens for tile in wanted.values())) > self.num_tokens:
            self.resize(power_of_two(total))
        alike: dict[Hashable, list[Tile]] = defaultdict(list)
        for key, tile in wanted.items():
            if key in self.known:
                self.known.move_to_end(key)
            else:
                alike[tuple((name, part.shape) for name, part in tile.inputs.items())].append(tile)
        self._evict_until(sum(tile.tokens for missing in alike.values() for tile in missing))
        for missing in alike.values():
            while missing:
                count = next(size for size in self.graphs.backend.tile_batches if size <= len(missing))
                batch, missing = missing[:count], missing[count:]
                rows = [[self.free.pop() for _ in range(tile.tokens)] for tile in batch]
                self._encode(batch, rows)
                self.known.update(zip(map(self._key, batch), rows, strict=True))
                self.counts.tiles_encoded += count

    def warm_up(self, tile: Tile, count: int) -> None:
        self._encode([tile] * count, [[0] * tile.tokens] * count)

    def _encode(self, tiles: list[Tile], rows: list[list[int]]) -> None:
        inputs = {name: torch.stack([tile.inputs[name] for tile in tiles]) for name in tiles[0].inputs}
        inputs["pixels"] = inputs["pixels"].to(self.embeddings.dtype)
        self.graphs.run(self.encode, inputs, torch.tensor(rows), states=(self.state,))
        self.graphs.backend.step()

    def encode(self, features: Tensor, inputs: dict[str, Tensor], rows: Tensor) -> None:
        features.index_copy_(0, rows.flatten(), self.vision.encode(**inputs).flatten(0, 1))

    def merge(self, features: Tensor, hidden: Tensor, gather: Gather) -> Tensor:
        """Put the images' features in place of their tokens' embeddings. Runs in a graph."""
        taps = F.embedding(gather.rows.clamp(min=0), features)  # [tokens, taps, hidden size]
        found = taps[:, 0] if gather.weights is None else (taps * gather.weights[..., None]).sum(1).to(hidden.dtype)
        kind = gather.rows[:, :1]
        hidden = torch.where(kind >= 0, found, hidden)
        separator = self.vision.separator
        return hidden if separator is None else torch.where(kind == SEPARATOR, separator, hidden)
