"""How every workload is measured: check equality, then alternate the sides."""

import functools
import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import backends
from ..backends.base import Backend
from ..doctor.samples import error
from ..errors import OptimumExtError
from ..training.config import TrainingConfig


@dataclass
class Setup:
    options: dict[str, Any]  # for `optimize`
    model: str | None = None  # the user's own, in place of the workload's
    repeats: int = 3
    compiled_stock: bool = False
    training: TrainingConfig | None = None  # the defaults of `train lora-sdxl`, so that those are timed

    @property
    def device(self) -> torch.device:
        return backends.choose(self.options["device"])

    @property
    def backend(self) -> Backend:
        return backends.of(self.device)

    @property
    def on_cpu(self) -> bool:
        return not self.backend.accelerator

    @property
    def dtype(self) -> torch.dtype:
        return self.options["dtype"]

    def clock(self) -> float:
        self.backend.synchronize()
        return time.perf_counter()


@dataclass
class Sample:
    """One run: what it computed, and the seconds of each row."""

    result: Tensor
    seconds: dict[str, float]
    streamed: dict[str, int] = field(default_factory=dict)  # the bytes that a bandwidth-bound row must read


@dataclass
class Workload:
    build: Callable[[str], Callable[[], Sample]]  # takes "ours", "stock" or "compiled"
    targets: dict[str, float | None]  # row: the speed-up aimed at
    arithmetic: dict[str, int] = field(default_factory=dict)  # row: how many times its seconds fit in the run
    baseline: str = "stock"
    compilable: bool = False
    own_processes: bool = False  # each side runs in another process, so there is no peak to read
    tolerance: float | None = None
    close: Callable[[], None] = lambda: None


class Arithmetic(torch.overrides.TorchFunctionMode):
    """Counts the floating-point operations of linear layers, convolutions and attention."""

    total = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (F.linear, F.conv2d):
            self.total += 2 * result.numel() * args[1][0].numel()
        elif function is F.scaled_dot_product_attention:
            key = args[1] if args else kwargs["key"]
            self.total += 4 * result.numel() * key.shape[-2] // (1 + bool((kwargs or {}).get("is_causal")))
        return result


@functools.cache
def limits(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """The best bytes a second of a plain read, and operations a second of a large matrix product."""
    backend = backends.of(device)

    def best(work: Callable[[], Any]) -> float:
        times = []
        for _ in range(6):
            started = time.perf_counter()
            kept = work()  # a lazy device computes only what is still held
            backend.synchronize()
            times.append(time.perf_counter() - started)
            del kept
        return min(times)

    side = backend.benchmark_side
    block, square = torch.ones(32 * side * side, device=device), torch.randn(side, side).to(device, dtype)
    with torch.no_grad():
        return block.nbytes / best(block.sum), 2 * side**3 / best(lambda: backend.linear(square, square, None))


def _check(name: str, ours: Tensor, stock: Tensor, setup: Setup, given: float | None) -> float:
    """The relative error, or for tokens the share that differ. In bf16 one near tie changes every later token."""
    if ours.is_floating_point():
        difference, tolerance = error(ours, stock), 1e-4 if setup.dtype == torch.float32 else 0.1
    else:
        difference = float((ours.cpu() != stock.cpu()).float().mean()) if ours.shape == stock.shape else 1.0
        tolerance = 0 if setup.dtype == torch.float32 else 0.99
    if difference > (tolerance if given is None else given):
        raise OptimumExtError(f"{name}: the result differs from stock's by {difference:.2g}, so it was not timed.")
    return difference


def measure(name: str, workload: Workload, setup: Setup) -> list[dict[str, Any]]:
    backend = setup.backend
    sides = ["ours", "stock", *(["compiled"] if setup.compiled_stock and workload.compilable else [])]
    runs, first, peaks, counter = {}, {}, {}, Arithmetic()

    def settled() -> int:
        gc.collect()
        backend.free_memory()
        return backend.memory_in_use()

    # A side's peak is what loading and one run add to the process. Ours goes first, and so pays for shared set-up.
    floor = settled()
    for side in sides:
        before = settled()
        backend.reset_peak_memory()
        runs[side] = workload.build(side)
        if side == "stock" and workload.arithmetic:
            with counter:
                first[side] = runs[side]()
        else:
            first[side] = runs[side]()
        peaks[side] = 0 if workload.own_processes else floor + backend.peak_memory() - before
    difference = _check(name, first["ours"].result, first["stock"].result, setup, workload.tolerance)
    samples = [{side: runs[side]().seconds for side in sides} for _ in range(setup.repeats)]
    runs.clear()
    workload.close()

    bandwidth, rate = limits(setup.device, setup.dtype)
    rows = []
    for row, target in workload.targets.items():
        record: dict[str, Any] = {"workload": name, "row": row, "baseline": workload.baseline, "difference": difference}
        for side in sides:
            times = [sample[side][row] for sample in samples]
            median = statistics.median(times)
            record[side] = {"seconds": median, "spread": (max(times) - min(times)) / median, "peak_bytes": peaks[side]}
        seconds = record["ours"]["seconds"]
        record |= {"speedup": record["stock"]["seconds"] / seconds, "target": target, "limit": None, "share": None}
        if row in first["ours"].streamed:
            record |= {"limit": "bandwidth", "share": first["ours"].streamed[row] / seconds / bandwidth}
        elif row in workload.arithmetic and counter.total:
            record |= {"limit": "arithmetic", "share": counter.total / workload.arithmetic[row] / seconds / rate}
        rows.append(record)
    return rows


def table(rows: list[dict[str, Any]]) -> str:
    def timed(side: dict[str, float]) -> str:
        seconds, spread = side["seconds"], f" ±{side['spread'] / 2:.0%}" if side["spread"] else ""
        return (f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms") + spread

    lines = [
        "| Work | Baseline | Ours | Speed-up | Target | Peak GiB, ours / baseline | Share of limit |",
        "|---" * 7 + "|",
    ]
    for row in rows:
        compiled = f"; compiled {timed(row['compiled'])}" if "compiled" in row else ""
        cells = [
            f"{row['workload']}: {row['row']}",
            f"{timed(row['stock'])} ({row['baseline']}){compiled}",
            timed(row["ours"]),
            f"{row['speedup']:.2f}",
            ""
            if row["target"] is None
            else f"{row['target']:g}, {'met' if row['speedup'] >= row['target'] else 'missed'}",
            " / ".join(
                f"{row[side]['peak_bytes'] / 2**30:.2f}" for side in ("ours", "stock") if row[side]["peak_bytes"]
            ),
            "" if row["share"] is None else f"{row['share']:.0%} of {row['limit']}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
