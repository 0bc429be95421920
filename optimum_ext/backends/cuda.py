"""NVIDIA GPUs: cuDNN attention through torch's SDPA, and CUDA graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .base import Backend, Captured

_BEST_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Cuda(Backend):
    name = "cuda"
    trains_in_fp16 = True
    collectives = "nccl"
    saves = "packages"

    def graph_mode(self, asked: str) -> str:
        return "capture" if asked == "auto" else asked

    def mode(self, graphs: str) -> str:
        return "CUDA graphs" if graphs == "capture" else super().mode(graphs)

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
        if q.shape[2] == 1:  # cuDNN plans each new length afresh, and a growing cache has a new one at every step
            return super().attention(q, k, v, mask, dropout, causal, scale)
        if q.shape[1] != k.shape[1] and (mask is not None or q.dtype == torch.float32):
            # Where cuDNN does not apply, only the memory-efficient kernel does, and it takes no grouped heads.
            k, v = (states.repeat_interleave(q.shape[1] // k.shape[1], 1) for states in (k, v))
        with sdpa_kernel(_BEST_FIRST, set_priority=True):
            return super().attention(q, k, v, mask, dropout, causal, scale)

    def capture(self, run: Callable[[], Any], device: torch.device, shared: list[Any]) -> Captured:
        # Recording executes nothing, so the warm-up that CUDA needs is also the one real run.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device):
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                first = run()
            # One cache's graphs run in turn and their results are copied out at once, so they can share a pool.
            pool = shared[0].pool() if shared else None
            with torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):
                outputs = run()
            torch.cuda.current_stream().wait_stream(side)
        shared.append(graph)

        def release() -> None:
            shared.remove(graph)
            graph.reset()

        return Captured(first, outputs, graph.replay, release)
