"""The write into a key or value cache."""

import torch
from torch import Tensor, nn


class KVCache(nn.Module):
    """Allocates and fills one layer's keys or values. The caller owns the tensor, so one module serves many."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.heads = heads  # on this rank
        self._shape: tuple[int, ...] | None = None

    def allocate(self, inp_seq_len: int, dtype: torch.dtype, device: torch.device, shape: tuple[int, ...]) -> Tensor:
        self._shape = shape
        return torch.zeros(shape, dtype=dtype, device=device)

    def get_shape(self) -> tuple[int, ...] | None:
        return self._shape

    def update(self, prev: Tensor, cur: Tensor, dim: int, idx: Tensor, inp_seq_len: int) -> Tensor:
        return prev.index_copy_(dim, idx, cur)

    def forward(self, cache: Tensor, rows: Tensor, places: Tensor) -> Tensor:
        return self.update(cache, rows, 0, places, 0)
