"""The interface that every device implements, with torch's own kernels as the default."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import OptimumExtError, warn

MASKED = -1e9  # finite, because a slice that is all -inf upsets Gaudi's softmax


def masked_value(dtype: torch.dtype) -> float:
    """What an additive mask holds where attention is barred. Twice this is still finite."""
    return max(MASKED, torch.finfo(dtype).min / 2)


def additive(keep: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, masked_value(dtype))


@dataclass
class Captured:
    """A recorded graph. `replay` overwrites `outputs`; `first` is the result of the one run made while recording."""

    first: Any
    outputs: Any
    replay: Callable[[], None]
    release: Callable[[], None]


class CaptureFailed(Exception):
    """The work cannot be recorded. It has been run once all the same, and `result` is what it gave."""

    def __init__(self, cause: BaseException, result: Any) -> None:
        super().__init__(next(iter(str(cause).splitlines()), type(cause).__name__))
        self.result = result


class Backend:
    name = "other"
    accelerator = True
    trains_in_fp16 = False
    has_fp8 = False
    has_wide_numbers = True  # float64 and complex
    collectives = "gloo"
    default_dtype = torch.bfloat16
    steps_per_read = 8  # decode steps between looks at the stop flags
    tile_batches: tuple[int, ...] = (4, 1)  # how many image tiles a vision graph takes
    prefix_bytes = 2 << 30
    benchmark_side = 4096  # of a matrix large enough to reach the device's limits
    saves: str | None = None  # how graphs reach another process: as "packages", or as "recipes"
    compiles_each_shape = False  # even for a lone op outside any graph
    joins_projections = False  # whether one wide product beats several narrow ones
    captures_compiled = False  # whether `graphs="compile"` also captures what it compiles
    has_own_linear = False  # whether `linear` can beat torch's

    @property
    def lazy(self) -> bool:
        """Whether every new shape costs a compilation, even with graphs off."""
        return False

    @property
    def api(self) -> Any:
        """`torch.cuda`, or this device's counterpart."""
        return getattr(torch, self.name, None)

    def expected(self) -> bool:
        """Whether `device="auto"` should take this device."""
        return self.api is not None and self.api.is_available()

    def open(self, index: int | None) -> torch.device:
        """Claim a card: the one named, or else this rank's."""
        index = int(os.environ.get("LOCAL_RANK", 0)) if index is None else index
        count = self.api.device_count() if self.expected() else 0
        if index >= count:
            raise OptimumExtError(f"Device {self.name}:{index} is absent: torch sees {count}. Choose another device.")
        self.api.set_device(index)
        return torch.device(self.name, index)

    def card(self) -> str:
        return self.api.get_device_name()

    def generation(self) -> str:
        """What compiled code is tied to."""
        return f"{self.name} {self.card()}"

    def recipe_cache(self) -> Path:
        raise OptimumExtError(f"{self.name} has no recipe cache.")

    def check_collectives(self, graphs: str) -> None:
        """Refuse a graph mode in which this process cannot run collectives."""

    def graph_mode(self, asked: str) -> str:
        """Resolve `graphs=` to "capture", "compile" or "off"."""
        if asked == "capture":
            warn(f"{self.name} cannot capture graphs, so the model runs without them.")
        return "compile" if asked == "compile" else "off"

    def mode(self, graphs: str) -> str:
        return {"off": "eager", "capture": "captured graphs", "compile": "compiled"}[graphs]

    def kernel_mask(self, mask: Tensor, query: Tensor, plain: bool) -> tuple[Tensor, Tensor | None]:
        """Turn a 4-D torch mask into the kernel's kind, and say which query rows to keep (None for all).

        A plain mask is additive, holds only 0 and `masked_value`, and leaves a key open to every query.
        """
        return (mask if mask.dtype == torch.bool else mask.to(query.dtype)), None

    def finite_mask(self, mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """An additive mask without -inf, which stays below every other entry, and the rows that it leaves a key."""
        low, barred = masked_value(dtype), mask.isinf()
        return mask.clamp(min=low).masked_fill(barred, 2 * low).to(dtype), ~barred.all(-1, keepdim=True)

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
        """[B, H, L, D] queries over [B, Hkv, S, D] keys. `causal` comes only with L == S and no mask."""
        grouped = q.shape[1] != k.shape[1]
        if grouped and q.shape[2] == 1 and (mask is None or mask.shape[1] == 1):
            # One token: a group's heads become queries of one head, so its keys are read once.
            folded = q.reshape(q.shape[0], k.shape[1], -1, q.shape[3])
            return F.scaled_dot_product_attention(folded, k, v, mask, dropout, scale=scale).reshape(*q.shape[:3], -1)
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=grouped)

    def rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(hidden, weight.shape, weight, eps)

    def rotary_tables(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        """From stock's [B or 1, L, D] tables to what `rotate` takes. All layers of a step can share the result."""
        half = sin.shape[-1] // 2
        return cos[:, None], torch.cat([-sin[..., :half], sin[..., half:]], -1)[:, None]

    def rotate(self, states: Tensor, *tables: Tensor) -> Tensor:
        """Rotate [B, H, L, D] queries or keys."""
        cos, signed_sin = tables
        first, second = states.chunk(2, -1)
        return torch.addcmul(states * cos, torch.cat([second, first], -1), signed_sin)

    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(hidden, weight, bias)

    def bind_linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        """`linear` for inference with these weights, with as much settled beforehand as can be."""
        return lambda hidden: self.linear(hidden, weight, bias)

    def compute_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which this device multiplies matrices of `dtype` fastest."""
        return dtype

    def fp8_settings(self, method: str, given: dict[str, Any]) -> dict[str, Any]:
        """What the quantizer's config needs besides on this device. Refuses what the device cannot run."""
        return {}

    def fp8_obstacle(self, kind: str, method: str) -> str | None:
        """Why a class of layer cannot take a scale method here."""
        return None

    def before_fp8(self) -> None:
        """Called before a model that will be measured or quantized moves to the device."""

    def after_fp8(self, model: torch.nn.Module) -> None:
        """Called once a model is quantized."""

    def address(self, tensor: Tensor) -> int:
        """Changes when a tensor is given other memory, as by assigning to its `.data`."""
        return tensor.data_ptr()

    def flush_recipes(self) -> None:
        """Wait until the recipe cache is on disk."""

    def step(self) -> None:
        """Launch whatever a lazy device has gathered."""

    def synchronize(self) -> None:
        self.api.synchronize()

    def capture(self, run: Callable[[], Any], device: torch.device, shared: list[Any]) -> Captured:
        raise OptimumExtError(f"{self.name} cannot capture graphs. Use graphs='auto'.")

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, dynamic=False)

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Torch's generators start from `seed` for a while. The host's then goes on where it was."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            yield

    def total_memory(self) -> int:
        return self.api.mem_get_info()[1]

    def memory_in_use(self) -> int:
        return self.api.memory_allocated()

    def reset_peak_memory(self) -> None:
        self.api.reset_peak_memory_stats()

    def peak_memory(self) -> int:
        return self.api.max_memory_allocated()

    def page_out(self, weight: Tensor) -> None:
        """Called when a weight has been copied, and will not be read again."""

    def free_memory(self) -> None:
        self.api.empty_cache()
