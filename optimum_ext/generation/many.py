"""Continuous batching: a row takes the next request as soon as its own is answered."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..compat import Module
from ..errors import OptimumExtError, Uncovered
from ..options import check_positive
from ..patches import record
from . import request
from .batch import Batch
from .loop import Generating, kernel_options, take_habana_keywords

Answer = tuple[int, Tensor]


def generate_many(
    model: Module,
    requests: Iterable[Mapping[str, Any]],
    size: int,
    options: dict[str, Any],
    on_error: Callable[[int, OptimumExtError], None] | None = None,
) -> Iterator[Answer]:
    """Without `on_error`, a bad request raises once the requests before it have been answered."""
    check_positive("batch_size", size)
    state = record.find(model)
    if state is None or state.kind is not Generating:
        raise OptimumExtError("generate_many needs a LLaVA-style model or a decoder that has been through optimize.")
    if options.get("streamer") is not None:
        raise OptimumExtError("generate_many takes no streamer. It yields each answer when that is finished.")
    return iter(_Run(Generating.of(model), requests, size, dict(options), on_error))


class _Run:
    def __init__(
        self,
        engine: Generating,
        requests: Iterable[Mapping[str, Any]],
        size: int,
        options: dict[str, Any],
        on_error: Callable[[int, OptimumExtError], None] | None,
    ) -> None:
        self.engine, self.options, self.on_error = engine, options, on_error
        self.extras = take_habana_keywords(engine.model, options)
        self.size = 1 if engine.options.measuring else size  # an empty row would be measured too
        self.waiting = self._read(requests)
        self.answers: list[Answer] = []
        self.failure: Exception | None = None
        self.sampling: dict[str, Any] = {}

    def _read(self, requests: Iterable[Mapping[str, Any]]) -> Iterator[tuple[int, request.Request | None]]:
        """Yields None in place of a request that is dealt with already."""
        try:
            for index, inputs in enumerate(requests):
                try:
                    yield index, self._prepare(index, inputs)
                except OptimumExtError as error:
                    if self.on_error is None:
                        raise OptimumExtError(f"Request {index}: {error}") from error
                    self.on_error(index, error)
        except Exception as error:
            self.failure = error

    def _prepare(self, index: int, inputs: Mapping[str, Any]) -> request.Request | None:
        ids = inputs.get("input_ids") if isinstance(inputs, Mapping) else None
        if not isinstance(ids, Tensor) or ids.ndim != 2 or len(ids) != 1:
            raise OptimumExtError("A request is a processor's output for one prompt, with return_tensors='pt'.")
        if settings := [
            key for key in inputs if key != "max_new_tokens" and hasattr(self.engine.model.generation_config, key)
        ]:
            raise OptimumExtError(f"{settings[0]} is shared by the whole batch. Pass it to generate_many.")
        arguments = {**self.options, **{key: value for key, value in inputs.items() if value is not None}}
        if arguments.get("max_new_tokens") is not None:
            check_positive("max_new_tokens", arguments["max_new_tokens"])
        try:
            call = self.engine.read(arguments, self.extras)
        except Uncovered:
            self.answers.append(
                (index, self.engine.model.generate(**arguments, **self.extras)[0, ids.shape[1] :].cpu())
            )
            return None
        self.sampling = call.sampling
        return call.requests[0]

    def __iter__(self) -> Iterator[Answer]:
        # The lock is held for a step and never across a yield, so the caller may use the model in between.
        engine, batch, owners = self.engine, None, [0] * self.size
        times, clock = self.extras.get("iteration_times"), time.perf_counter()
        try:
            while True:
                free = [row for row in range(self.size) if batch is None or batch.requests[row] is None]
                arrivals: list[tuple[int, request.Request]] = []
                while len(arrivals) < len(free) and (arrival := next(self.waiting, None)):
                    arrivals += [(arrival[0], arrival[1])] if arrival[1] else []
                    yield from self._take_answers()
                if not arrivals and len(free) == self.size:
                    break
                with engine.exclusive(), kernel_options(engine.model, self.extras):
                    if arrivals or engine.graphs.mode != "off":
                        engine.refresh(thorough=bool(arrivals))
                    batch = batch or Batch(
                        engine, self.size, [one for _, one in arrivals], self.extras.get("bucket_size")
                    )
                    self._step(batch, owners, list(zip(free, arrivals, strict=False)))
                if times is not None:
                    times.append(time.perf_counter() - clock)
                    clock += times[-1]
                yield from self._take_answers()
        finally:
            if batch is not None:
                with engine.lock:
                    batch.close()
        if self.failure is not None:
            raise self.failure

    def _step(self, batch: Batch, owners: list[int], arrivals: list[tuple[int, tuple[int, request.Request]]]) -> None:
        if any(batch.requests):
            batch.decode()  # first, since it also runs the free rows and would overwrite a newcomer's logits
        for row, (index, one) in arrivals:
            batch.admit(row, one, eager=self.extras.get("limit_hpu_graphs", False))
            owners[row] = index
            self.engine.fast_calls += 1
        batch.choose(self.sampling)
        batch.read()
        for row, answered in enumerate(batch.requests):
            if answered and answered.finished:
                self.answers.append((owners[row], torch.tensor(answered.tokens)))
                batch.release(row)

    def _take_answers(self) -> list[Answer]:
        answers, self.answers = self.answers, []
        return answers
