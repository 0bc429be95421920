"""What the routes that run a model have in common."""

import asyncio
import copy
import queue
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from fastapi import Request, Response

from ..errors import is_out_of_memory
from . import input_images
from .config import ServeConfig
from .dispatch import Dispatcher, Item, RequestHandle, Result, Worker
from .media_budget import MediaBudget
from .metrics import Metrics
from .protocol import ApiError, ModelRequest

Preprocessor = TypeVar("Preprocessor")
T = TypeVar("T")
_PREPROCESSING_THREADS = 2


class Endpoint(NamedTuple):
    summary: str
    body: type[ModelRequest]
    answer: Callable[[Request, Any], Awaitable[Response]]  # takes the request, and its parsed body
    takes_form: bool = False  # whether the body is multipart/form-data, and not JSON


class ModelRoute(Generic[Item, Result]):
    """Turns an HTTP request into work items, and their results into a response. Only rank 0 has one."""

    endpoints: dict[str, Endpoint]  # by path

    def __init__(self, config: ServeConfig, dispatcher: Dispatcher[Item, Result], metrics: Metrics) -> None:
        self.config = config
        self.dispatcher = dispatcher
        self.metrics = metrics

    def submit(self, request: Request, items: Sequence[Item]) -> RequestHandle[Item, Result]:
        """Send items to the worker. Those that are unfinished when the request ends, however it ends, are aborted."""
        handle = RequestHandle(self.dispatcher, items)
        request.state.cleanup.callback(handle.close)
        return handle


class PreprocessorPool(Generic[Preprocessor]):
    """Threads that turn requests into a model's inputs. A tokenizer is not safe to share, so each gets a copy."""

    def __init__(self, preprocessor: Preprocessor, config: ServeConfig, metrics: Metrics) -> None:
        self.config = config
        self.budget = MediaBudget(config, metrics, _PREPROCESSING_THREADS)
        self.threads = ThreadPoolExecutor(_PREPROCESSING_THREADS, "optimum-ext-prepare")
        self.idle: queue.SimpleQueue[Preprocessor] = queue.SimpleQueue()
        for _ in range(_PREPROCESSING_THREADS):
            self.idle.put(copy.deepcopy(preprocessor))

    async def run(self, work: Callable[[Preprocessor], T], files: input_images.Files | None = None) -> T:
        """Call `work` on one of the threads, once there is room for the `files` that it decodes."""
        if files is None or not (files.images or files.videos):
            return await self._run(work)
        pixels = await asyncio.to_thread(input_images.count_pixels, files, self.config)
        return await self.budget.decode(pixels, lambda: self._run(work))

    def hold(self, request: Request, inputs: object) -> None:
        """Count a request's inputs against the budget until it ends."""
        self.budget.hold(inputs, request.state.cleanup)

    async def _run(self, work: Callable[[Preprocessor], T]) -> T:
        def with_preprocessor() -> T:
            preprocessor = self.idle.get()
            try:
                return work(preprocessor)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                raise ApiError.of(error) from None
            finally:
                self.idle.put(preprocessor)

        return await asyncio.wrap_future(self.threads.submit(with_preprocessor))


@dataclass(frozen=True)
class Service(Generic[Item, Result]):
    """A loaded model's worker, which every rank runs, and the maker of its route, which only rank 0 calls."""

    worker: Worker[Item, Result]
    make_route: Callable[[ServeConfig, Dispatcher[Item, Result], Metrics], ModelRoute[Item, Result]]
