"""Finding a device, asking what it supports, and managing its memory."""

import contextlib
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import OptimumExtError


class Device:
    name = "other"  # torch's device type
    is_accelerator = True
    trains_in_fp16 = False
    has_fp8 = False
    has_float64_and_complex = True
    # Whether a convolution's weight keeps its layout. Gaudi reorders it at first use, under a graph that slices it.
    keeps_weight_layouts = False
    collectives = "gloo"  # torch.distributed's back end

    @property
    def api(self) -> ModuleType:
        """`torch.cuda`, or this device's counterpart."""
        return getattr(torch, self.name)

    def is_present(self) -> bool:
        """Whether `device="auto"` should take this device."""
        return hasattr(torch, self.name) and self.api.is_available()

    def open(self, index: int | None) -> torch.device:
        """Claim a card: the one named, or else this rank's."""
        if index is None:
            index = int(os.environ.get("LOCAL_RANK", 0))
        count = self.api.device_count() if self.is_present() else 0
        if index >= count:
            raise OptimumExtError(f"Device {self.name}:{index} is absent: torch sees {count}. Choose another device.")
        self.api.set_device(index)
        return torch.device(self.name, index)

    def card_name(self) -> str:
        return self.api.get_device_name()

    def compile_target(self) -> str:
        """Name the hardware that compiled code is tied to."""
        return f"{self.name} {self.card_name()}"

    def synchronize(self) -> None:
        self.api.synchronize()

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Start torch's generators from `seed`. Afterwards the host's generator goes on where it was."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            yield

    # Memory

    def storage_id(self, tensor: Tensor) -> int:
        """Return a number that changes when a tensor is given other memory, as by assigning to its `.data`."""
        return tensor.data_ptr()

    def total_memory(self) -> int:
        return self.api.mem_get_info()[1]

    def free_bytes(self) -> int:
        self.free_memory()
        return self.api.mem_get_info()[0]

    def memory_in_use(self) -> int:
        return self.api.memory_allocated()

    def reset_peak_memory(self) -> None:
        self.api.reset_peak_memory_stats()

    def peak_memory(self) -> int:
        return self.api.max_memory_allocated()

    def page_out(self, weight: Tensor) -> None:
        """Let go of the memory of a weight that has been copied, and will not be read again."""

    def free_memory(self) -> None:
        self.api.empty_cache()

    # FP8

    def fp8_settings(self, method: str, given: dict[str, Any], compiled: bool) -> dict[str, Any]:
        """Return what the quantizer's config needs besides on this device, and refuse what the device cannot run."""
        return {}

    def fp8_skip_reason(self, class_name: str, method: str) -> str | None:
        """Say why a class of layer cannot take a scale method here."""
        return None

    def before_fp8(self) -> None:
        """Prepare the device, before a model that will be measured or quantized moves to it."""

    def after_fp8(self, model: nn.Module) -> None:
        """Finish a model that has just been quantized."""
