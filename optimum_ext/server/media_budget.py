"""Bound the memory that all requests' images and videos take together. A small file can decode to a gigabyte."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import TypeVar

from torch import Tensor

from ..graphs import trees
from .config import ServeConfig
from .metrics import Metrics

T = TypeVar("T")


class MediaBudget:
    """Requests take turns to have their files decoded. It is used on the event loop."""

    def __init__(self, config: ServeConfig, metrics: Metrics, threads: int) -> None:
        self.config, self.threads = config, threads
        self.decoding = 0  # requests
        self.pixels = 0  # of those
        self.input_bytes = 0  # of the open requests that have been through the processor
        self._turn = asyncio.Lock()
        self._has_changed = asyncio.Event()
        metrics.gauge("decoding_pixels", "Pixels of the images being decoded", lambda: self.pixels)
        metrics.gauge("input_bytes", "Memory of open requests' processed images", lambda: self.input_bytes)

    async def decode(self, pixels: int, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` once there is room for this many pixels."""
        async with self._turn:
            while not self._has_room(pixels):
                self._has_changed.clear()
                await self._has_changed.wait()
            self.decoding += 1
            self.pixels += pixels

        def release(job: "asyncio.Future[T]") -> None:
            if not job.cancelled():
                job.exception()  # or asyncio would log the error of a request whose client has gone
            self.decoding -= 1
            self.pixels -= pixels
            self._has_changed.set()

        job = asyncio.ensure_future(work())
        job.add_done_callback(release)
        return await asyncio.shield(job)  # a thread cannot be cancelled, so its pixels count until it ends

    def hold(self, inputs: object, cleanup: ExitStack) -> None:
        """Count the tensors among a request's inputs until the request ends."""
        tensors: list[Tensor] = trees.flatten(inputs)[0]
        self.hold_bytes(sum(tensor.nbytes for tensor in tensors), cleanup)

    def hold_bytes(self, size: int, cleanup: ExitStack) -> None:
        self.input_bytes += size
        cleanup.callback(self._release_inputs, size)

    def _release_inputs(self, size: int) -> None:
        self.input_bytes -= size
        self._has_changed.set()

    def _has_room(self, pixels: int) -> bool:
        return (
            self.decoding < self.threads
            and self.pixels + pixels <= self.config.max_pixels
            and self.input_bytes < self.config.max_input_bytes
        )
