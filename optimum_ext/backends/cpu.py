"""Any CPU."""

import contextlib
import ctypes
import hashlib
import mmap
import platform
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from ..errors import OptimumExtError
from .base import Backend
from .cpu_kernels import CpuKernels
from .device import Device
from .graphs import Graphs
from .procfs import proc_field
from .tuning import Tuning

_MADV_PAGEOUT = 21  # it loses no data; Python's mmap does not name it


class CpuDevice(Device):
    name = "cpu"
    is_accelerator = False
    has_fp8 = True
    keeps_weight_layouts = True

    def is_present(self) -> bool:
        return True

    def open(self, index: int | None) -> torch.device:
        return torch.device("cpu")

    def card_name(self) -> str:
        model = proc_field("/proc/cpuinfo", "model name") or platform.machine()
        return f"{model}, {torch.get_num_threads()} threads"

    def compile_target(self) -> str:
        # Inductor compiles for the very processor that it runs on.
        features = hashlib.sha256(proc_field("/proc/cpuinfo", "flags").encode()).hexdigest()[:8]
        return f"cpu {platform.machine()} {torch.backends.cpu.get_cpu_capability()} {features}"

    def fp8_settings(self, method: str, given: dict[str, Any], compiled: bool) -> dict[str, Any]:
        if "opt" in method or given.get("dynamic_quantization"):
            named = f"The scale method {method}" if "opt" in method else "dynamic_quantization"
            raise OptimumExtError(f"{named} runs on Gaudi only. On a CPU, use maxabs_hw or maxabs_pow2.")
        # A CPU only rounds to FP8 and back, and has no scales of its own to align to.
        return {"use_qdq": True, "device_for_scales": given.get("device_for_scales", "GAUDI3")}

    def fp8_skip_reason(self, class_name: str, method: str) -> str | None:
        if class_name == "Conv2d" and "pcs" in method:
            return "a CPU has no per-channel scales for convolutions"
        return None

    def synchronize(self) -> None:
        pass

    def total_memory(self) -> int:
        return psutil.virtual_memory().total

    def memory_in_use(self) -> int:
        return _resident("VmRSS")

    def reset_peak_memory(self) -> None:
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")

    def peak_memory(self) -> int:
        return _resident("VmHWM")

    def page_out(self, weight: Tensor) -> None:
        """Drop the pages of a weight that is mapped from a checkpoint. They would last as long as the whole file's."""
        if platform.system() == "Linux" and not weight.untyped_storage().resizable():
            before = weight.data_ptr() % mmap.PAGESIZE
            start, length = ctypes.c_void_p(weight.data_ptr() - before), ctypes.c_size_t(before + weight.nbytes)
            ctypes.CDLL(None).madvise(start, length, _MADV_PAGEOUT)

    def free_memory(self) -> None:
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)


class CpuGraphs(Graphs):
    saves = "packages"


def _resident(name: str) -> int:
    if kibibytes := proc_field("/proc/self/status", name):
        return int(kibibytes.split()[0]) << 10
    return psutil.Process().memory_info().rss


BACKEND = Backend(
    CpuDevice(),
    CpuKernels(),
    CpuGraphs("cpu"),
    Tuning(
        default_dtype=torch.float32,
        attention="in place",
        attention_call_cost=256,
        padded_pass_tokens=512,
        draft_pass_tokens=32,
        default_rows=16,
        steps_per_read=1,
        tile_batch_sizes=(1,),
        prefix_cache_bytes=256 << 20,
        benchmark_matrix_size=2048,
        joins_projections=True,
    ),
)
