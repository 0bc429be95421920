"""The two guidance passes on two ranks, with one exchange a step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..graphs import trees
from ..parallel.process_groups import GuidancePair
from ..runtime.stock_calls import Keywords

Denoise = Callable[[Keywords], Any]
_LATENTS = ("sample", "hidden_states", "x")  # as denoisers name them


class DistributedGuidance:
    def __init__(self, pair: GuidancePair) -> None:
        self.pair = pair
        self.first_result: object = None  # what the first of two calls returned
        self._last_seen: tuple[torch.Size, trees.Structure] | None = None  # the latents' shape, and their result's

    def in_one_batch(self, denoise: Denoise, inputs: Keywords) -> object:
        """Give each rank half of the rows."""
        latents = next(inputs[name] for name in _LATENTS if name in inputs)
        rows = len(latents)
        if rows % 2:
            return denoise(inputs)

        def own_half(tensor: Tensor) -> Tensor:
            is_batched = tensor.ndim > 0 and len(tensor) == rows
            return tensor.chunk(2)[self.pair.index] if is_batched else tensor

        if isinstance(latents, Tensor):
            (half,), structure = trees.flatten(denoise(trees.map_tensors(own_half, inputs)))
            return structure.unflatten([self.pair.exchange(half).flatten(0, 1)])
        # Z-Image takes and returns lists, with a tensor for each row.
        own_rows = slice(self.pair.index * rows // 2, (self.pair.index + 1) * rows // 2)
        lists = {name: value[own_rows] for name, value in inputs.items() if isinstance(value, list)}
        result = denoise(trees.map_tensors(own_half, inputs) | lists)
        result[0][:] = self.pair.exchange(torch.stack(result[0])).flatten(0, 1).unbind()
        return result

    def from_first_rank(self, result: object) -> object:
        """Give both ranks the first one's result."""
        tensors, structure = trees.flatten(result)
        return structure.unflatten(self.pair.exchange(tensor)[0] for tensor in tensors)

    def in_two_calls(self, denoise: Denoise, inputs: Keywords, device: torch.device) -> object:
        """Have each rank skip one call. A pipeline reads the first result after the second call, which fills it in."""
        if self.first_result is None:
            self.first_result = self._first_call(denoise, inputs, device)
            return self.first_result
        (first,), structure = trees.flatten(self.first_result)
        self.first_result = None
        computed = first
        if self.pair.index == 1:
            (computed,), _ = trees.flatten(denoise(inputs))
        both = self.pair.exchange(computed)
        first.copy_(both[0])
        return structure.unflatten([both[1]])

    def _first_call(self, denoise: Denoise, inputs: Keywords, device: torch.device) -> object:
        shape = inputs["hidden_states"].shape
        if self.pair.index == 1 and self._last_seen and self._last_seen[0] == shape:
            return trees.moved(self._last_seen[1].zeros(), device)
        result = denoise(inputs)  # the second rank too, once, to learn its shape
        self._last_seen = shape, trees.flatten(result)[1]
        return result
