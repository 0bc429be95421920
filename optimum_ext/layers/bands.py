"""Attention within short segments of one long sequence, in shapes that do not depend on where the segments end.

The sequence is cut into blocks as long as the longest segment. All that a query can see then lies in a band: its own
block and the two beside it. So the cost grows with the length, where a mask over all keys would cost its square.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backends.base import additive
from .attention import attend


def _blocks(sequence: Tensor, size: int) -> Tensor:
    """[L, ...] to [blocks, size, ...]."""
    padding = (0, 0) * (sequence.ndim - 1) + (0, -len(sequence) % size)
    return (F.pad(sequence, padding) if padding[-1] else sequence).unflatten(0, (-1, size))


def _bands(blocks: Tensor) -> Tensor:
    beyond = F.pad(blocks, (0, 0) * (blocks.ndim - 1) + (1, 1))
    return torch.cat([beyond[:-2], blocks, beyond[2:]], 1)


def band_mask(segments: Tensor, longest: int, dtype: torch.dtype) -> Tensor:
    """`segments` gives each place the number of its segment, from 1. Padding has 0."""
    blocks = _blocks(segments, longest)
    return additive(blocks[:, None, :, None] == _bands(blocks)[:, None, None, :], dtype)


def attend_in_bands(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    """From [1, H, L, D] to [1, L, H * D], under a `band_mask`."""
    length = q.shape[2]
    q, k, v = (_blocks(states[0].transpose(0, 1), mask.shape[2]) for states in (q, k, v))
    q, k, v = (states.transpose(1, 2) for states in (q, _bands(k), _bands(v)))
    output, _ = attend(module, q, k, v, mask, scale=scale, plain_mask=True)
    return output.flatten(0, 1)[None, :length]
