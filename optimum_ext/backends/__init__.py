"""One small interface over the devices. Only this package imports a vendor library or tests a device type."""

from typing import Any

import torch

from ..errors import OptimumExtError
from .base import Backend
from .cpu import Cpu
from .cuda import Cuda
from .hpu import Hpu
from .npu import Npu

_BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (Hpu(), Cuda(), Npu(), Cpu())}  # best first
TORCH = Backend()


def of(device: torch.device) -> Backend:
    """The back end for a tensor's device. Other devices, such as meta, get torch's own kernels."""
    return _BACKENDS.get(device.type, TORCH)


def choose(device: Any = "auto") -> torch.device:
    """Resolve a device that the user named, and make sure that it is there."""
    name, _, index = str(device).lower().partition(":")
    if name == "auto":
        name = next(backend.name for backend in _BACKENDS.values() if backend.expected())
    if name not in _BACKENDS or not (index.isdecimal() or index == ""):
        raise OptimumExtError(f"Unknown device {device!r}. Choose auto, {', '.join(_BACKENDS)}.")
    return _BACKENDS[name].open(int(index) if index else None)
