"""Measure a workload: check that ours and stock agree, and then time them in turn.

A "side" is one way to run the work: "ours", "stock", "compiled" (stock under torch.compile) or "exact" (stock in fp32).
A workload times one or more things, each of which is a row of the table.
"""

import dataclasses
import functools
import gc
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypedDict

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from .. import backends
from ..backends.base import Backend
from ..errors import OptimumExtError
from ..loading.device_config import OptimizeOptions
from ..testing.samples import error
from ..training.diffusion.config import DiffusionTrainingConfig

if TYPE_CHECKING:
    from ..server.config import ServeConfig

_ROUNDING_ALLOWANCE = 1.5  # times stock's own error in that dtype


@dataclass
class BenchConfig:
    options: OptimizeOptions
    model: str | None = None  # the user's own, in place of the workload's
    repeats: int = 3
    compiled_stock: bool = False
    training: DiffusionTrainingConfig | None = None  # the defaults of `train lora-sdxl`, so that those are timed
    serving: "Callable[[], ServeConfig] | None" = None  # likewise; it raises if the extra is absent

    @property
    def device(self) -> torch.device:
        return backends.choose(self.options["device"])

    @property
    def backend(self) -> Backend:
        return backends.of(self.device)

    @property
    def on_cpu(self) -> bool:
        return not self.backend.device.is_accelerator

    @property
    def dtype(self) -> torch.dtype:
        return self.options["dtype"]

    def in_fp32(self) -> "BenchConfig":
        return dataclasses.replace(self, options={**self.options, "dtype": torch.float32})

    def clock(self) -> float:
        """Wait for the device, and return the time in seconds."""
        self.backend.device.synchronize()
        return time.perf_counter()


@dataclass
class RunResult:
    """What one run computed, and the seconds of each row."""

    result: Tensor
    seconds: dict[str, float]
    bytes_read: dict[str, int] = field(default_factory=dict)  # the bytes that a bandwidth-bound row must read
    logits: Callable[[], Tensor] | None = None  # teacher-forced, where `result` is tokens

    def values(self) -> Tensor:
        """Return what can be compared across dtypes: logits in place of tokens, where one near tie would change the
        rest.
        """
        return (self.logits() if self.logits else self.result).float().cpu()


@dataclass
class Workload:
    build: Callable[[str], Callable[[], RunResult]]  # loads a side, and returns the function that runs it once
    targets: dict[str, float | None]  # row: the speed-up aimed at
    compute_bound: dict[str, int] = field(default_factory=dict)  # row: how many times a run does its work
    baseline: str = "stock"  # what the table calls the side "stock"
    compilable: bool = False
    own_processes: bool = False  # each side runs in another process, so there is no peak to read
    tolerance: float | None = None
    dtype: torch.dtype | None = None  # in place of the config's
    ceilings: dict[str, float] = field(default_factory=dict)  # row: the most seconds; such a row has no baseline
    reads_targets: dict[str, float] = field(default_factory=dict)  # row: the most reads of its bytes that it may take
    memory_target: float | None = None  # the most that our peak may be, as a multiple of the baseline's
    close: Callable[[], None] = lambda: None


class Timing(TypedDict):
    seconds: float  # the median
    spread: float  # the range, as a fraction of the median
    peak_bytes: int


class TableRow(TypedDict, total=False):
    """A row of the table, as the JSON file holds it. It has either a comparison, or `seconds` and a `ceiling`."""

    workload: str
    row: str
    model: str
    baseline: str
    difference: float
    ours: Timing
    stock: Timing
    compiled: Timing
    speedup: float
    target: float | None
    limit: str | None  # "bandwidth" or "arithmetic"
    share: float | None  # of that limit, which ours reaches
    reads_target: float | None  # the most that 1 / share should be
    memory_target: float | None  # the most that our peak should be, as a multiple of the baseline's
    seconds: float
    ceiling: float


def _seconds(device: torch.device, work: Callable[[], Tensor]) -> list[float]:
    times = []
    for _ in range(6):
        started = time.perf_counter()
        kept = work()  # a lazy device computes only what is still held
        backends.of(device).device.synchronize()
        times.append(time.perf_counter() - started)
        del kept
    return times


def bandwidth(device: torch.device) -> float:
    """Measure the bytes a second of a plain read, as a median. It drifts on a shared host, so it is never kept."""
    block = torch.ones(32 * backends.of(device).tuning.benchmark_matrix_size ** 2, device=device)
    return block.nbytes / statistics.median(_seconds(device, block.sum))


@functools.cache
@torch.no_grad()
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Measure the operations a second of a large matrix product."""
    backend = backends.of(device)
    size = backend.tuning.benchmark_matrix_size
    matrix = torch.randn(size, size).to(device, dtype)
    return 2 * size**3 / min(_seconds(device, lambda: backend.kernels.linear(matrix, matrix, None)))


def _check_agreement(
    name: str, first: dict[str, RunResult], workload: Workload, exact: Callable[[], Tensor] | None
) -> float:
    """Return how far ours is from stock, or raise if that is too far.

    It is the relative error, or for tokens the fraction that differ. Below fp32 it is the error against stock in fp32.
    """
    ours, stock = first["ours"].result, first["stock"].result
    if exact is not None and workload.tolerance is None:
        reference = exact()
        difference, stock_error = (error(first[side].values(), reference) for side in ("ours", "stock"))
        tolerance = _ROUNDING_ALLOWANCE * stock_error
    elif ours.is_floating_point():
        difference, tolerance = error(ours, stock), workload.tolerance or 1e-4
    else:
        difference = float((ours.cpu() != stock.cpu()).float().mean()) if ours.shape == stock.shape else 1.0
        tolerance = 0
    if not difference <= tolerance < math.inf:
        raise OptimumExtError(
            f"{name}: the result differs from stock's by {difference:.2g}, over {tolerance:.2g}, so it was not timed."
        )
    return difference


def _flop_counter() -> FlopCounterMode:
    """Return torch's FLOP counter, with the formula that it lacks for the CPU's fused attention."""
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    formula = {attention: lambda q, k, v, *_, **__: sdpa_flop_count(q, (*q[:2], *k[2:]), (*q[:2], *v[2:]))}
    return FlopCounterMode(display=False, custom_mapping=formula)


def measure(
    name: str, workload: Workload, config: BenchConfig, exact: Callable[[], Tensor] | None = None
) -> list[TableRow]:
    """Check and time a workload, and return its rows. For one below fp32, `exact` gives stock's values in fp32."""
    backend = config.backend
    sides = ["ours", "stock"]
    if config.compiled_stock and workload.compilable:
        sides.append("compiled")
    runs = {}
    first = {}  # each side's first run, which is not timed
    peaks = {}
    counter = _flop_counter()

    def memory_after_cleanup() -> int:
        gc.collect()
        backend.device.free_memory()
        return backend.device.memory_in_use()

    # A side's peak is what loading and one run add to the process. Ours goes first, and so pays for shared set-up.
    floor = memory_after_cleanup()
    for side in sides:
        before = memory_after_cleanup()
        backend.device.reset_peak_memory()
        runs[side] = workload.build(side)
        first[side] = runs[side]()
        peaks[side] = 0 if workload.own_processes else floor + backend.device.peak_memory() - before
    difference = _check_agreement(name, first, workload, exact)
    if workload.compute_bound:
        with counter:
            runs["stock"]()
    repeats: list[dict[str, dict[str, float]]] = []
    bandwidths = []
    for _ in range(config.repeats):
        repeats.append({})
        for side in sides:
            repeats[-1][side] = runs[side]().seconds
            if first["ours"].bytes_read:
                bandwidths.append(bandwidth(config.device))
    runs.clear()
    for result in first.values():
        result.logits = None  # it holds its model
    workload.close()

    def timing(side: str, row: str) -> Timing:
        times = [repeat[side][row] for repeat in repeats]
        median = statistics.median(times)
        return Timing(seconds=median, spread=(max(times) - min(times)) / median, peak_bytes=peaks[side])

    rows = []
    for row, target in workload.targets.items():
        record = TableRow(workload=name, row=row, baseline=workload.baseline, difference=difference)
        record["ours"] = timing("ours", row)
        record["stock"] = timing("stock", row)
        if "compiled" in sides:
            record["compiled"] = timing("compiled", row)
        seconds = record["ours"]["seconds"]
        record.update({"speedup": record["stock"]["seconds"] / seconds, "target": target, "limit": None, "share": None})
        record["memory_target"] = workload.memory_target
        if row in first["ours"].bytes_read:
            record["limit"] = "bandwidth"
            record["share"] = first["ours"].bytes_read[row] / seconds / statistics.median(bandwidths)
            record["reads_target"] = workload.reads_targets.get(row)
        elif row in workload.compute_bound and counter.get_total_flops():
            record["limit"] = "arithmetic"
            flops = peak_flops(config.device, workload.dtype or config.dtype)
            record["share"] = counter.get_total_flops() / workload.compute_bound[row] / seconds / flops
        rows.append(record)
    for row, ceiling in workload.ceilings.items():
        rows.append(TableRow(workload=name, row=row, seconds=first["ours"].seconds[row], ceiling=ceiling))
    return rows


def run(name: str, make: Callable[[BenchConfig], Workload], config: BenchConfig) -> list[TableRow]:
    """Make a workload and measure it."""
    workload = make(config)

    def exact() -> Tensor:
        return make(config.in_fp32()).build("exact")().values()

    return measure(name, workload, config, None if (workload.dtype or config.dtype) == torch.float32 else exact)


def format_table(rows: list[TableRow]) -> str:
    """Return the rows as a Markdown table."""
    lines = [
        "| Work | Baseline | Ours | Speed-up | Target | Peak GiB, ours / baseline | Against the limit |",
        "|---" * 7 + "|",
    ]
    lines += [_format_ceiling(row) if "ceiling" in row else _format_comparison(row) for row in rows]
    return "\n".join(lines)


def _format_ceiling(row: TableRow) -> str:
    verdict = "met" if row["seconds"] <= row["ceiling"] else "missed"
    return f"| {row['workload']}: {row['row']} | | {row['seconds']:.1f} s | | {row['ceiling']:g} s, {verdict} | | |"


def _format_comparison(row: TableRow) -> str:
    baseline = f"{_format_timing(row['stock'])} ({row['baseline']})"
    if "compiled" in row:
        baseline += f"; compiled {_format_timing(row['compiled'])}"
    target = ""
    if row["target"] is not None:
        verdict = "met" if row["speedup"] >= row["target"] else "missed"
        target = f"{row['target']:g}, {verdict}"
    cells = [
        f"{row['workload']}: {row['row']}",
        baseline,
        _format_timing(row["ours"]),
        f"{row['speedup']:.2f}",
        target,
        _format_peaks(row),
        _format_limit(row),
    ]
    return f"| {' | '.join(cells)} |"


def _format_peaks(row: TableRow) -> str:
    ours, baseline = row["ours"]["peak_bytes"], row["stock"]["peak_bytes"]
    text = " / ".join(f"{peak / 2**30:.2f}" for peak in (ours, baseline) if peak)
    if target := row.get("memory_target"):
        text += f" ({target:g} times, {'met' if ours <= target * baseline else 'missed'})"
    return text


def _format_limit(row: TableRow) -> str:
    if row["share"] is None:
        return ""
    if row["limit"] == "arithmetic":
        return f"{row['share']:.0%} of arithmetic"
    reads, target = 1 / row["share"], row.get("reads_target")
    verdict = f" ({target:g}, {'met' if reads <= target else 'missed'})" if target else ""
    return f"{reads:.2f} reads{verdict}"


def _format_timing(timing: Timing) -> str:
    seconds = timing["seconds"]
    text = f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"
    if timing["spread"]:
        text += f" ±{timing['spread'] / 2:.0%}"
    return text
