"""The decoder's two passes over a fixed-size cache.

Each row keeps its tokens from position 0 with no padding, so a position is also a place in the cache, and a row does
not depend on its batch mates. A layer's keys are one flat [rows * heads * capacity, head size] tensor, because an HPU
graph can write into a whole tensor with `index_copy_` but not into a view.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.base import additive
from ..compat import Module
from ..models.llama import sliding_window
from .images import NEWLINE

Rows = dict[str, Any]
EMPTY, BROKEN = -1, -2  # in `answer`, whose last place is never a token's and is BROKEN once the row has gone NaN
_COUNTERS = ("token", "position", "count", "limit", "floor")


class Step:
    """One pass's view of the cache. Each attention layer hands it new keys and values, and gets back what to attend to.

    `rows` is [B] and `positions` [B, L]. Attention covers the first `span` places, or only the new keys if that is 0.
    """

    def __init__(self, state: Rows, rows: Tensor, positions: Tensor, span: int, heads: int, every_row: bool) -> None:
        self.state, self.rows, self.positions, self.span, self.every_row = state, rows, positions, span, every_row
        self.size, self.capacity = state["answer"].shape
        device = positions.device
        # A first pass fills the whole row, so that nothing is left of its last occupant, not even a NaN.
        written = positions[:, None] if span else torch.arange(self.capacity, device=device)
        starts = (rows[:, None] * heads + torch.arange(heads, device=device)) * self.capacity
        self.places = (starts[:, :, None] + written).flatten()
        self.masks: dict[int | None, Tensor | None] = {}

    def exchange(self, attention: Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        layer, window = attention.layer_idx, sliding_window(attention)
        if window not in self.masks:
            self.masks[window] = self._mask(window, v.dtype)
        k = self._write(attention.k_cache, self.state["keys"][layer], k)
        return k, self._write(attention.v_cache, self.state["values"][layer], v), self.masks[window]

    def _write(self, writer: Module, cache: Tensor, new: Tensor) -> Tensor:
        _, heads, length, size = new.shape
        filled = new if self.span else F.pad(new, (0, 0, 0, self.capacity - length))
        cache = writer(cache, filled.reshape(-1, size), self.places)
        if not self.span:
            return new
        known = cache.view(self.size, heads, self.capacity, size)[:, :, : self.span]
        return known if self.every_row else known.index_select(0, self.rows)

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor | None:
        length = self.positions.shape[1]
        if not self.span and (window is None or window >= length):
            return None  # the kernel's own triangle: padding comes last, where no real token looks
        distance = self.positions[:, None, :, None] - torch.arange(self.span or length, device=self.positions.device)
        return additive(distance >= 0 if window is None else (distance >= 0) & (distance < window), dtype)


class Decoder:
    def __init__(self, model: Module, text: Module, body: Module | None) -> None:
        self.model, self.text, self.body = model, text, body

    @property
    def heads(self) -> int:
        return self.text.layers[0].self_attn.k_cache.heads

    def allocate(self, size: int, capacity: int) -> Rows:
        weight = self.text.norm.weight
        vocabulary, device = self.text.config.vocab_size, weight.device
        layers = [layer.self_attn for layer in self.text.layers]
        shape = (size * self.heads * capacity, layers[0].head_dim)
        return {
            "keys": [layer.k_cache.allocate(0, weight.dtype, device, shape) for layer in layers],
            "values": [layer.v_cache.allocate(0, weight.dtype, device, shape) for layer in layers],
            "logits": torch.zeros(size, vocabulary, device=device),
            "answer": torch.full((size, capacity), EMPTY, device=device),
            "done": torch.ones(size, dtype=torch.bool, device=device),
            **{name: torch.zeros(size, vocabulary, dtype=torch.bool, device=device) for name in ("seen", "stops")},
            **{name: torch.zeros(size, dtype=torch.long, device=device) for name in _COUNTERS},
        }

    def _layers(self, hidden: Tensor, step: Step) -> Tensor:
        rotary = self.text.rotary_emb(hidden, step.positions)
        for layer in self.text.layers:
            hidden = layer(hidden, position_embeddings=rotary, static_step=step)
        return hidden

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.model.lm_head(self.text.norm(hidden))[:, 0].float()

    def prefill(self, state: Rows, pool: dict[str, Tensor], prompt: dict[str, Any], span: int) -> None:
        """Run one prompt, from position `start`, into one row, and set that row up to answer."""
        row, ids = prompt["row"], prompt["ids"]
        hidden = self.text.embed_tokens(ids)
        if prompt["index"] is not None:
            hidden = self._with_images(hidden, pool["features"], prompt["index"], prompt["weights"])
        positions = prompt["start"] + torch.arange(len(ids), device=ids.device)
        hidden = self._layers(hidden[None], Step(state, row, positions[None], span, self.heads, every_row=False))
        state["logits"].index_copy_(0, row, self._logits(hidden.index_select(1, prompt["last"])))
        for name, value in prompt["settings"].items():
            state[name].index_copy_(0, row, value)
        state["answer"].index_fill_(0, row, EMPTY)

    def _with_images(self, hidden: Tensor, features: Tensor, index: Tensor, weights: Tensor | None) -> Tensor:
        taps = F.embedding(index.clamp(min=0), features)  # [L, taps, H]
        gathered = taps[:, 0] if weights is None else (taps * weights[..., None]).sum(1).to(hidden.dtype)
        hidden = torch.where(index[:, :1] >= 0, gathered, hidden)
        newline = getattr(self.body, "image_newline", None)
        return hidden if newline is None else torch.where(index[:, :1] == NEWLINE, newline, hidden)

    def decode(self, state: Rows, span: int) -> None:
        """Run every row's latest token."""
        token = state["token"]
        rows = torch.arange(len(token), device=token.device)
        step = Step(state, rows, state["position"][:, None], span, self.heads, every_row=True)
        state["logits"].copy_(self._logits(self._layers(self.text.embed_tokens(token[:, None]), step)))

    def extract(self, state: Rows, row: Tensor, span: int) -> Tensor:
        """A copy of one row's first `span` keys and values: [2 * layers, heads, span, head size]."""
        size, capacity = state["answer"].shape
        caches = [*state["keys"], *state["values"]]
        return torch.cat(
            [cache.view(size, self.heads, capacity, -1)[:, :, :span].index_select(0, row) for cache in caches]
        )

    def insert(self, state: Rows, row: Tensor, saved: Tensor) -> None:
        """Fill one row from what `extract` returned."""
        capacity = state["answer"].shape[1]
        places = row * (self.heads * capacity) + torch.arange(self.heads * capacity, device=row.device)
        for cache, part in zip([*state["keys"], *state["values"]], saved, strict=True):
            cache.index_copy_(0, places, F.pad(part, (0, 0, 0, capacity - part.shape[1])).flatten(0, 1))

    def enlarge(self, state: Rows, smaller: Rows) -> None:
        """Take over every row of a cache with less capacity."""
        capacity, earlier = state["answer"].shape[1], smaller["answer"].shape[1]
        for name, old in smaller.items():
            if name in ("keys", "values"):
                for cache, part in zip(state[name], old, strict=True):
                    cache.copy_(F.pad(part.unflatten(0, (-1, earlier)), (0, 0, 0, capacity - earlier)).flatten(0, 1))
            else:
                state[name].copy_(F.pad(old, (0, capacity - earlier), value=EMPTY) if name == "answer" else old)
