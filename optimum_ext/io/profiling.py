"""The `--profiling_steps` flags."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import profiler


@contextlib.contextmanager
def trace(folder: Path, skipped: int, steps: int) -> Iterator[Any]:
    """Yields something whose `step()` ends a step. The traced steps go to `folder`, for TensorBoard or Perfetto."""
    if not steps:
        yield SimpleNamespace(step=lambda: None)
        return
    schedule = profiler.schedule(wait=0, warmup=skipped, active=steps, repeat=1)
    with profiler.profile(schedule=schedule, on_trace_ready=profiler.tensorboard_trace_handler(str(folder))) as running:
        yield running
