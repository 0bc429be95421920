"""The host's side of a batch: which request is in which row, and when to look at the device."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import sampling
from .decoder import BROKEN
from .engine import Engine
from .images import TEXT
from .prefixes import Prefix, common_length
from .request import Request

_FIRST_ROOM = 256  # new tokens that a row has room for before its cache must grow
_WORTHWHILE = 0.9  # a prefix is used if what remains is at most this share, since the rest then needs a mask


class Batch:
    """Use it under the engine's lock, and `close` it afterwards."""

    def __init__(self, engine: Engine, size: int, requests: list[Request], bucket_size: int | None = None) -> None:
        self.engine, self.bucket_size = engine, bucket_size or engine.options.bucket_size
        self.requests: list[Request | None] = [None] * size
        self.chosen = [0] * size  # how often each row's request has been through `choose`
        self.capacity = max(map(self._room_for, requests))
        self.state = engine.take_cache(size, self.capacity)
        engine.backend.step()

    def _room_for(self, request: Request) -> int:
        length = len(request.ids)
        needed = max(length + min(request.limit, _FIRST_ROOM), self.engine.prompt_length(length, self.bucket_size))
        return self.engine.cache_length(needed, self.bucket_size)

    def _span(self, length: int) -> int:
        return min(self.engine.cache_length(length, self.bucket_size), self.capacity)

    def close(self) -> None:
        self.engine.return_cache(self.state)

    def admit(self, row: int, request: Request, eager: bool = False) -> None:
        """Prefill `request` into `row`."""
        engine, length = self.engine, len(request.ids)
        if self._room_for(request) > self.capacity:
            self._enlarge(self._room_for(request))
        start = self._restore_prefix(row, request) if engine.prefixes.limit else 0
        padding = engine.prompt_length(length - start, self.bucket_size) - (length - start)
        index, weights = self._gather_index(request, start, padding)
        prompt = {
            "row": torch.tensor([row]),
            "ids": F.pad(request.ids[start:], (0, padding)),
            "start": torch.tensor([start]),
            "last": torch.tensor([length - start - 1]),
            "index": index,
            "weights": weights,
            "settings": self._settings(request),
        }
        states = (self.state, engine.pool)
        span = self._span(length) if start else 0
        engine.graphs.run(engine.decoder.prefill, prompt, span, states=states, eager=eager)
        engine.backend.step()
        self.requests[row], self.chosen[row], request.era = request, 0, engine.era

    def release(self, row: int) -> None:
        """Free a finished row, and keep its conversation for a follow-up."""
        request, self.requests[row], engine = self.requests[row], None, self.engine
        if request is None or request.era != engine.era or not engine.prefixes.limit:
            return
        # The last token was never run, and idle steps may have written over the one before it.
        content = torch.cat([request.content, torch.tensor(request.tokens)])[:-2]
        span, caches = self._span(len(content)), [*self.state.tensors["keys"], *self.state.tensors["values"]]
        size = sum(cache.nbytes for cache in caches) * span // (self.capacity * len(self.requests))
        if len(content) and engine.prefixes.make_room(content, size):
            engine.prefixes.entries.append(
                Prefix(content, self._copy(engine.decoder.extract, torch.tensor([row]), span))
            )

    def _copy(self, function: Any, *arguments: Any) -> Any:
        result = self.engine.graphs.run(function, *arguments, states=(self.state,), eager=True)
        self.engine.backend.step()
        return result

    def _restore_prefix(self, row: int, request: Request) -> int:
        """Fill the start of `row` from the store or from another row, and return where its own work begins."""
        engine, length = self.engine, len(request.ids)
        known, stored = engine.prefixes.longest(request.content)
        mate = None
        for other, running in enumerate(self.requests):
            if running and running.era == engine.era and running.finite:
                shared = min(common_length(request.content, running.content), len(running.ids) - 1)
                known, mate = (shared, other) if shared > known else (known, mate)
        start = min(known, length - 1)
        rest = engine.prompt_length(length - start, self.bucket_size)
        if rest > _WORTHWHILE * engine.prompt_length(length, self.bucket_size):
            return 0
        if mate is not None:
            saved = self._copy(engine.decoder.extract, torch.tensor([mate]), self._span(known))
        elif stored is not None:
            saved = stored.saved
            engine.prefixes.touch(stored)
        self._copy(engine.decoder.insert, torch.tensor([row]), saved)
        start = min(start, self.capacity - rest)  # the padding must fit into the row too
        engine.reused += start
        return start

    def _enlarge(self, capacity: int) -> None:
        smaller, self.capacity = self.state, capacity
        self.state = self.engine.take_cache(len(self.requests), capacity)
        self._copy(self.engine.decoder.enlarge, smaller.tensors)
        self.engine.return_cache(smaller)

    def _gather_index(self, request: Request, start: int, padding: int) -> tuple[Tensor | None, Tensor | None]:
        """For each token from `start`, the pool rows that replace it. Encodes the images that reach that far."""
        vision = self.engine.vision
        places = request.image_places.split([len(image.index) for image in request.images])
        needed = [(image, at) for image, at in zip(request.images, places, strict=True) if at[-1] >= start]
        if vision is None or not needed:
            return None, None
        taps = max(image.index.shape[1] for image, _ in needed)
        index = torch.full((len(request.ids) + padding, taps), TEXT)
        weights = torch.full(index.shape, 1 / taps)
        slots = torch.tensor(vision.place([tile for image, _ in needed for tile in image.tiles]))
        for (image, at), own in zip(needed, slots.split([len(p.tiles) for p, _ in needed]), strict=True):
            tile, token = image.index.clamp(min=0) // vision.tokens, image.index % vision.tokens
            index[at] = torch.where(image.index < 0, image.index, own[tile] * vision.tokens + token)
            if image.weights is not None:
                weights[at] = image.weights
        return index[start:], weights[start:] if taps > 1 else None

    def _settings(self, request: Request) -> dict[str, Tensor]:
        vocabulary = self.state.tensors["logits"].shape[1]
        seen, stops = torch.zeros(2, 1, vocabulary, dtype=torch.bool)
        seen[0, request.penalized] = True
        stops[0, [stop for stop in request.stops if 0 <= stop < vocabulary]] = True
        counters = {"token": int(request.ids[-1]), "position": len(request.ids) - 1, "count": 0, "done": False}
        counters |= {"limit": request.limit, "floor": request.floor}
        return {"seen": seen, "stops": stops, **{name: torch.tensor([value]) for name, value in counters.items()}}

    def choose(self, settings: dict[str, Any]) -> None:
        shared = self.engine.options.ranks > 1
        self.engine.graphs.run(sampling.choose, settings, shared, states=(self.state,), light=True)
        self.chosen = [count + 1 for count in self.chosen]

    def decode(self) -> None:
        rows = zip(self.requests, self.chosen, strict=True)
        reach = max(len(request.ids) + count for request, count in rows if request and not request.finished)
        if reach >= self.capacity:
            most = max(len(request.ids) + request.limit for request in self.requests if request)
            self._enlarge(self.engine.cache_length(min(2 * self.capacity, most), self.bucket_size))
        self.engine.graphs.run(self.engine.decoder.decode, self._span(reach), states=(self.state,))
        self.engine.backend.step()
        self.engine.steps += 1

    def read(self) -> None:
        """Bring every row's answer so far to its request, in one copy from the device."""
        answers = self.state.tensors["answer"].cpu()
        for request, answer, count in zip(self.requests, answers, self.chosen, strict=True):
            if request and not request.finished:
                request.tokens += [token for token in answer[len(request.tokens) : count].tolist() if token >= 0]
                request.era = None if answer[-1] == BROKEN else request.era
