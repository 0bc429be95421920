"""NVIDIA GPUs: torch's SDPA among the kernels that the user allows, and CUDA graphs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import compat
from .base import Backend
from .device import Device
from .experts import Experts, Routing, in_groups
from .graphs import CaptureFailed, Graphs, Recording
from .kernels import Kernels
from .tuning import Tuning


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one stream to capture on. Graphs share a memory pool only if they were captured on one stream."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _own_workspaces() -> Iterator[None]:
    """Have cuBLAS take its workspace from the graph's pool. The stream's own is freed when any graph is reset."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@functools.cache
def _has_grouped_product(device: torch.device) -> bool:
    """Whether torch has one kernel for it, as on Hopper and Blackwell. Elsewhere it reads the groups' sizes back."""
    return compat.torch.grouped_mm is not None and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _grouped_product(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    return compat.torch.grouped_mm(rows, stack.transpose(1, 2), offs=ends)


class CudaDevice(Device):
    name = "cuda"
    trains_in_fp16 = True
    keeps_weight_layouts = True
    collectives = "nccl"


class CudaKernels(Kernels):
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
        if q.shape[2] > 1 and q.shape[1] != k.shape[1] and (mask is not None or q.dtype == torch.float32):
            # Where cuDNN does not apply, only the memory-efficient kernel does, and it takes no grouped heads.
            k, v = (states.repeat_interleave(q.shape[1] // k.shape[1], 1) for states in (k, v))
        return super().attention(q, k, v, mask, dropout, causal, scale)

    def experts(self, hidden: Tensor, routing: Routing, experts: Experts) -> Tensor:
        is_aligned = all(size % 8 == 0 for size in experts.down.shape[1:])  # to 16 bytes
        if hidden.dtype == torch.bfloat16 and is_aligned and _has_grouped_product(hidden.device):
            return in_groups(hidden, routing, experts, _grouped_product)
        return super().experts(hidden, routing, experts)


class CudaGraphs(Graphs):
    saves = "packages"
    captures_compiled = True

    def resolve_mode(self, asked: str) -> str:
        return "capture" if asked == "auto" else asked

    def describe_mode(self, mode: str) -> str:
        return "CUDA graphs" if mode == "capture" else super().describe_mode(mode)

    def capture(self, run: Callable[[], object], device: torch.device, siblings: list[Any]) -> Recording:
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(device)
        # One cache's graphs run in turn and their results are copied out at once, so they can share a pool.
        pool = siblings[0].pool() if siblings else torch.cuda.graph_pool_handle()
        caller = torch.cuda.current_stream(device)
        stream.wait_stream(caller)
        try:
            with torch.cuda.device(device), torch.cuda.stream(stream):
                first = run()  # recording executes nothing, so the warm-up that CUDA needs is also the one real run
                try:
                    with _own_workspaces(), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                        outputs = run()
                except RuntimeError as error:
                    _recover(device, pool)
                    raise CaptureFailed(error.__context__ or error, (first,)) from error
        finally:
            caller.wait_stream(stream)
        siblings.append(graph)

        def release() -> None:
            siblings.remove(graph)
            graph.reset()

        return Recording(first, outputs, graph.replay, release)


def _recover(device: torch.device, pool: tuple[int, int]) -> None:
    """Stop the allocator and the random generator from recording after a failed capture."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    # Only another capture, here an empty one, stops the generator.
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=_capture_stream(device), capture_error_mode="thread_local"):
        torch.zeros(1, device=device)


BACKEND = Backend(CudaDevice(), CudaKernels(), CudaGraphs("cuda"), Tuning(attention="varlen", joins_projections=True))
