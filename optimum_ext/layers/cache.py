"""One layer's share of the KV pool: [slots, key heads, head size] for keys, and the same for values."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

SCRATCH_SLOT = 0  # padding is written here
ZERO_SLOT = 1  # and read from here, so that no query meets stale memory, which might be NaN


class Slots(NamedTuple):
    """Outside graphs, a lone row whose slots are consecutive has slices, and is read where it lies."""

    write: Tensor | slice  # [rows * tokens]
    read: Tensor | slice | None  # [rows, context], or None for the new tokens alone


class KVCache(nn.Module):
    """Writes into the pool, and reads a context from it. The caller owns the tensor."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.heads = heads  # on this rank
        self._shape: tuple[int, ...] | None = None

    def allocate(self, inp_seq_len: int, dtype: torch.dtype, device: torch.device, shape: tuple[int, ...]) -> Tensor:
        """The slots are left unwritten, so that a CPU takes their memory only when they are used."""
        self._shape = shape
        reserved = torch.tensor([SCRATCH_SLOT, ZERO_SLOT]).to(device)
        pool = torch.empty(shape, dtype=dtype, device=device)
        return pool.index_copy_(0, reserved, torch.zeros(2, *shape[1:], dtype=dtype, device=device))

    def get_shape(self) -> tuple[int, ...] | None:
        return self._shape

    def update(self, prev: Tensor, cur: Tensor, dim: int, idx: Slots, inp_seq_len: int) -> Tensor:
        """The quantizer widens whatever this returns, so it returns the context and not the pool."""
        if isinstance(idx.write, slice):
            prev[idx.write] = cur
        else:  # an HPU graph can write into a whole tensor, but not into a view
            prev.index_copy_(dim, idx.write, cur.flatten(0, 1))
        if idx.read is None:
            return cur
        if isinstance(idx.read, slice):
            return prev[None, idx.read]
        return prev.index_select(dim, idx.read.flatten()).unflatten(0, idx.read.shape)

    def forward(self, pool: Tensor, states: Tensor, slots: Slots) -> Tensor:
        return self.update(pool, states, 0, slots, 0)


class PagedKV(NamedTuple):
    """What one attention layer needs in one pass."""

    keys: Tensor
    values: Tensor
    slots: Slots
    mask: Tensor | None  # additive, [rows, 1, tokens, context]; None for the kernel's own triangle

    def update(self, attention: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store [rows, heads, tokens, head size] keys and values, and return those of the whole context."""
        writers: dict[str, Any] = attention._modules
        k = writers["k_cache"].forward(self.keys, k.transpose(1, 2), self.slots)
        v = writers["v_cache"].forward(self.values, v.transpose(1, 2), self.slots)
        return k.transpose(1, 2), v.transpose(1, 2)


class Uncached(NamedTuple):
    """In place of `PagedKV`, for a pass over whole sequences that keeps nothing."""

    mask: Tensor | None

    def update(self, attention: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return k, v


Context = PagedKV | Uncached
