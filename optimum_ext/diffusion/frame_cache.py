"""Half of a video VAE in captured graphs, which update its cache in place.

The cache of a 720p video has 8 GB. As inputs and outputs, three graphs would hold four copies of it.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..graphs import trees, weights
from ..graphs.cache import Shape, State
from ..models.video_vae import FrameCache
from ..options import RunOptions
from ..patches import record
from ..runtime.saved_graphs.arguments import describe, placeholders
from ..runtime.stock_calls import Keywords
from .network import NetworkRuntime

_META = torch.device("meta")


class FrameCacheRuntime(NetworkRuntime):
    def __init__(self, model: nn.Module, options: RunOptions) -> None:
        super().__init__(model, options)
        self._is_reserved = False
        self._caches: OrderedDict[trees.Structure, State[FrameCache]] = OrderedDict()  # least recently used first
        self._next_layouts: dict[trees.Structure, trees.Structure] = {}  # by a call's inputs: the cache that it leaves

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Serve one caller, which works through one video at a time. Only such a caller may be lent the caches."""
        with self.lock:
            earlier = self._is_reserved
            try:
                self._is_reserved = True
                yield
            finally:
                self._is_reserved = earlier

    def close(self) -> None:
        super().close()
        self._caches.clear()
        self._next_layouts.clear()

    def warm_up(self, shape: Shape) -> None:
        if shape["work"] == "frames":
            self._run_in_place(placeholders(shape["arguments"]))
        else:
            super().warm_up(shape)

    def _in_graph(self, given: Keywords, in_pipeline: bool, warming_up: bool = False) -> object:
        captures = self.graphs.mode == "capture" and not self.graphs.fallback_reason
        if captures and self._is_reserved and given.get("feat_cache") is not None:
            return self._run_in_place(given)
        return super()._in_graph(given, in_pipeline, warming_up)

    def _run_in_place(self, given: Keywords) -> Tensor:
        cache = given["feat_cache"]
        source = self._cache_for(trees.flatten(cache)[1])
        target = self._cache_for(self._next_layout(given))
        self._evict_beyond_limits()
        _copy(cache, source.tensors)
        inputs = {**given, "feat_cache": None}
        shape = {"work": "frames", "arguments": describe(given)}
        frames = self.graphs.run(self.advance, inputs, states=(source, target), shape=shape)
        self.backend.graphs.mark_step()
        cache[:] = target.tensors
        return frames

    def _cache_for(self, layout: trees.Structure) -> State[FrameCache]:
        if layout not in self._caches:
            self._caches[layout] = State(layout.zeros(str(self.device)))
        self._caches.move_to_end(layout)
        return self._caches[layout]

    def _evict_beyond_limits(self) -> None:
        """Drop the oldest caches and their graphs. The newest three are those of the present video."""
        while len(self._caches) > 3 and (len(self._caches) > self.graphs.limit or self._holds_too_much()):
            self.graphs.forget(self._caches.popitem(last=False)[1])

    def _holds_too_much(self) -> bool:
        tensors, _ = trees.flatten([cache.tensors for cache in self._caches.values()])
        return sum(tensor.nbytes for tensor in tensors) > self.graphs.max_bytes

    def _next_layout(self, given: Keywords) -> trees.Structure:
        """Find the shapes of the cache after a call, by making that call on the meta device."""
        _, call = trees.flatten(given)
        if call not in self._next_layouts:
            locations = weights.locate(self.model, [*self.graphs.snapshot.weights, *self.graphs.snapshot.adapters])
            empty_weights = [torch.empty_like(table[name], device=_META) for table, name in locations]
            with weights.swapped(locations, empty_weights):
                _, cache = self._run_stock(call.zeros("meta"))
            self._next_layouts[call] = trees.flatten(cache)[1]
        return self._next_layouts[call]

    def _run_stock(self, inputs: Keywords) -> tuple[Tensor, FrameCache]:
        cache = list(inputs["feat_cache"])
        frames = record.stock(self.model, "forward")(**{**inputs, "feat_cache": cache, "feat_idx": [0]})
        return frames, cache

    def advance(self, source: FrameCache, target: FrameCache, inputs: Keywords) -> Tensor:
        """Run one chunk, in a graph. From the third chunk on, `source` and `target` are one cache."""
        frames, cache = self._run_stock({**inputs, "feat_cache": source})
        _copy(cache, target)
        return frames


def _copy(source: FrameCache, target: FrameCache) -> None:
    for frames, buffer in zip(source, target, strict=True):
        if isinstance(frames, Tensor) and isinstance(buffer, Tensor) and frames is not buffer:
            buffer.copy_(frames)
