"""The settings of `patch`, `optimize` and the commands."""

from dataclasses import dataclass
from numbers import Integral

from .errors import InputError

GRAPH_MODES = ("auto", "capture", "compile", "off")
MAX_GRAPHS = 64
MIN_TEMPERATURE = 1e-5  # a lower temperature would overflow, so it means greedy decoding
DEFAULT_PDF_DPI = 144  # a letter or A4 page is then about 1,200 by 1,650 pixels
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".gif")
STEP_CACHE_THRESHOLDS = {"first_block": 0.05, "mag": 0.06}  # diffusers' defaults
SCHEDULERS = {  # the commands' name: diffusers' class
    "default": None,
    "ddim": "DDIMScheduler",
    "pndm": "PNDMScheduler",
    "euler_discrete": "EulerDiscreteScheduler",
    "euler_ancestral_discrete": "EulerAncestralDiscreteScheduler",
    "heun_discrete": "HeunDiscreteScheduler",
    "dpm_solver": "DPMSolverMultistepScheduler",
    "flow_match_euler_discrete": "FlowMatchEulerDiscreteScheduler",
}


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a positive whole number, not {value!r}.")


@dataclass(frozen=True)
class PatchOptions:
    use_flash_attention: bool = True
    flash_attention_recompute: bool | None = None  # None leaves it to the back end
    flash_attention_fast_softmax: bool = False


@dataclass(frozen=True)
class RunOptions:
    graphs: str = "auto"
    bucket_size: int | None = None
    max_graphs: int = MAX_GRAPHS
    prefix_cache: bool | int = True  # a number is the limit in bytes
    kv_cache_bytes: int | None = None
    ranks: int = 1
    quantized: bool = False
    measuring: bool = False  # FP8 observers are watching: they must see every real value and no padding
    context_ranks: int = 1  # that share a denoiser's tokens
    distributed_cfg: bool = False  # whether two ranks share the guidance passes
    flat_attention: bool = True  # if not, attention over the KV pool gathers and masks on every device
    narrow_weights: bool = True  # whether a CPU may keep 16-bit copies of fp32 weights

    def __post_init__(self) -> None:
        if self.graphs not in GRAPH_MODES:
            raise InputError(f"graphs must be one of {', '.join(GRAPH_MODES)}, not {self.graphs!r}.")
        check_positive("max_graphs", self.max_graphs)
        if self.bucket_size is not None:
            check_positive("bucket_size", self.bucket_size)
        if self.kv_cache_bytes is not None:
            check_positive("kv_cache_bytes", self.kv_cache_bytes)
        if not isinstance(self.prefix_cache, int) or self.prefix_cache < 0:
            raise InputError(f"prefix_cache must be True, False or a number of bytes, not {self.prefix_cache!r}.")
