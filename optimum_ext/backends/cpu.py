"""Any CPU: torch's kernels, chosen for speed."""

import contextlib
import ctypes
import hashlib
import math
import mmap
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import OptimumExtError
from .base import Backend


def _field(path: str, name: str) -> str:
    """An entry of one of Linux's status files, or "" on other systems."""
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")


_INTEL = _field("/proc/cpuinfo", "vendor_id") == "GenuineIntel"
_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_BF16_UNITS = _ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported() and torch.cpu._is_avx512_bf16_supported()
_SMALL_WEIGHT = 1 << 16  # elements; below this oneDNN's set-up costs more than it saves
_FEW_ROWS = 16 if _INTEL else 2  # up to here torch's own bf16 product, which widens in registers, wins
_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# On Intel's processors MKL streams one row at the memory's speed by itself, and a batch of slices takes twice as long.
_MKL_ROWS = 2 if _INTEL else 0
_STREAMED_ROWS = 0 if _INTEL else 2 if _AVX512 else 16
_SWAPPED_ROWS = 32 if _ONEDNN and _AVX512 and not _INTEL else 0
_PIECES = 16
_MADV_PAGEOUT = 21  # it loses no data; Python's mmap does not name it
# MKL leaves cores idle on a short product, and on AMD never uses AVX-512. Its other long products beat oneDNN's.
_ONEDNN_ROWS = 0 if not _ONEDNN else 128 if not _AVX512 else 512 if _INTEL else math.inf


class Cpu(Backend):
    name = "cpu"
    accelerator = False
    default_dtype = torch.float32
    steps_per_read = 1
    tile_batches = (1,)
    prefix_bytes = 256 << 20
    benchmark_side = 2048
    has_fp8 = True
    saves = "packages"
    has_own_linear = True
    joins_projections = True

    def expected(self) -> bool:
        return True

    def open(self, index: int | None) -> torch.device:
        return torch.device("cpu")

    def card(self) -> str:
        model = _field("/proc/cpuinfo", "model name") or platform.machine()
        return f"{model}, {torch.get_num_threads()} threads"

    def generation(self) -> str:
        # Inductor compiles for the very processor that it runs on.
        features = hashlib.sha256(_field("/proc/cpuinfo", "flags").encode()).hexdigest()[:8]
        return f"cpu {platform.machine()} {torch.backends.cpu.get_cpu_capability()} {features}"

    def compute_dtype(self, dtype: torch.dtype) -> torch.dtype:
        native = dtype == torch.float64 or (dtype == torch.bfloat16 and _BF16_UNITS)
        return dtype if native else torch.float32

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        dropout: float,
        causal: bool,
        scale: float | None,
        softmax_mode: str = "None",
        recompute: bool | None = None,
    ) -> Tensor:
        wide = self.compute_dtype(q.dtype)
        if wide == q.dtype:
            return super().attention(q, k, v, mask, dropout, causal, scale)
        if mask is not None and mask.is_floating_point():
            mask = mask.to(wide)
        return super().attention(q.to(wide), k.to(wide), v.to(wide), mask, dropout, causal, scale).to(q.dtype)

    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        dtype = hidden.dtype
        if dtype != weight.dtype or dtype == torch.float64 or torch.is_autocast_enabled("cpu"):
            return F.linear(hidden, weight, bias)
        if torch.compiler.is_compiling() and hidden.numel() == hidden.shape[-1] and not torch.is_grad_enabled():
            # Inductor makes one loop of this, which widens in registers and is fused with its neighbours.
            output = (hidden.float()[..., None, :] * weight.float()).sum(-1)
            return (output if bias is None else output + bias).to(dtype)
        wide = self.compute_dtype(dtype)
        if wide != dtype:
            if hidden.numel() <= _FEW_ROWS * hidden.shape[-1]:
                return F.linear(hidden, weight, bias)
            return self.linear(hidden.to(wide), weight.to(wide), None if bias is None else bias.to(wide)).to(dtype)
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or weight.numel() < _SMALL_WEIGHT:
            return F.linear(hidden, weight, bias)
        rows, pieces = hidden.numel() // hidden.shape[-1], math.gcd(weight.shape[0], _PIECES)
        if 0 < rows <= _STREAMED_ROWS and dtype == torch.float32 and torch.get_num_threads() <= pieces:
            return _streamed(hidden, weight, bias, pieces)
        if 0 < rows <= _SWAPPED_ROWS and dtype == torch.float32:
            return _swapped(hidden, weight, bias)
        if _MKL_ROWS < rows <= _ONEDNN_ROWS:
            return _onednn(hidden, weight, bias)
        return F.linear(hidden, weight, bias)

    def bind_linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        """At one row, the choice of a kernel and the views around it cost a third as much as the product."""
        general, (outputs, width) = super().bind_linear(weight, bias), weight.shape
        pieces = math.gcd(outputs, _PIECES)
        if not _STREAMED_ROWS or weight.dtype != torch.float32 or weight.numel() < _SMALL_WEIGHT:
            return lambda hidden: F.linear(hidden, weight, bias) if hidden.numel() == width else general(hidden)
        if not weight.is_contiguous():
            return general
        slices = weight.view(pieces, -1, width)

        def linear(hidden: Tensor) -> Tensor:
            if hidden.shape != (1, 1, width) or not hidden.is_contiguous() or torch.get_num_threads() > pieces:
                return general(hidden)
            output = torch.bmm(slices, hidden.as_strided((pieces, width, 1), (0, 1, width))).view(1, 1, outputs)
            return output if bias is None else output.add_(bias)

        return linear

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        if hidden.numel() != weight.numel() or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return super().rms_norm(hidden, weight, eps)
        # Torch's is a dozen small ops. One row's scale is a plain number.
        length = torch.linalg.vector_norm(hidden, dtype=torch.promote_types(hidden.dtype, torch.float32)).item()
        return hidden.mul((length * length / weight.numel() + eps) ** -0.5 if length else 0).mul_(weight)

    def fp8_settings(self, method: str, given: dict[str, Any]) -> dict[str, Any]:
        if "opt" in method or given.get("dynamic_quantization"):
            named = f"The scale method {method}" if "opt" in method else "dynamic_quantization"
            raise OptimumExtError(f"{named} runs on Gaudi only. On a CPU, use maxabs_hw or maxabs_pow2.")
        # A CPU only rounds to FP8 and back, and has no scales of its own to align to.
        return {"use_qdq": True, "device_for_scales": given.get("device_for_scales", "GAUDI3")}

    def fp8_obstacle(self, kind: str, method: str) -> str | None:
        return "a CPU has no per-channel scales for convolutions" if kind == "Conv2d" and "pcs" in method else None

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
        """One that is mapped from a checkpoint would stay resident for as long as any other weight of that file."""
        if platform.system() == "Linux" and not weight.untyped_storage().resizable():
            before = weight.data_ptr() % mmap.PAGESIZE
            start, length = ctypes.c_void_p(weight.data_ptr() - before), ctypes.c_size_t(before + weight.nbytes)
            ctypes.CDLL(None).madvise(start, length, _MADV_PAGEOUT)

    def free_memory(self) -> None:
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)


def _streamed(hidden: Tensor, weight: Tensor, bias: Tensor | None, pieces: int) -> Tensor:
    """A product with few rows, as a batch of slices of the weight: each core reads its own, and repacks nothing."""
    *leading, width = hidden.shape
    output = torch.bmm(weight.view(pieces, -1, width), hidden.reshape(-1, width).T.expand(pieces, -1, -1))
    if output.shape[-1] > 1:  # a single column is already laid out as a row
        output = output.flatten(0, 1).T.contiguous()
    output = output.view(*leading, -1)
    return output if bias is None else output.add_(bias)


def _onednn(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """It has no backward pass."""
    return torch.ops.mkldnn._linear_pointwise(hidden, weight, bias, "none", [], "")


def _swapped(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN repacks its second operand at every call. With few rows, let that be the rows and not the weight."""
    *leading, width = hidden.shape
    output = _onednn(weight, hidden.reshape(-1, width).contiguous(), None).T.contiguous().view(*leading, -1)
    return output if bias is None else output.add_(bias)


def _resident(name: str) -> int:
    if kibibytes := _field("/proc/self/status", name):
        return int(kibibytes.split()[0]) << 10
    return psutil.Process().memory_info().rss
