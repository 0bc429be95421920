"""The device settings that the tasks and the server share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypedDict

import torch

from .. import backends


class OptimizeOptions(TypedDict, total=False):
    """Keyword arguments of `optimize`."""

    device: str | torch.device
    dtype: torch.dtype
    graphs: str
    tensor_parallel: bool
    quant_config: Path | str | Literal[False] | None
    max_graphs: int
    prefix_cache: bool
    flat_attention: bool
    narrow_weights: bool
    use_flash_attention: bool
    flash_attention_recompute: bool | None
    flash_attention_fast_softmax: bool


@dataclass(frozen=True, kw_only=True)
class DeviceConfig:
    """The device flags. Here and in subclasses, each field is the flag of its name, which `--help` explains."""

    device: str = "auto"
    bf16: bool = False
    graphs: str = "auto"
    no_flash_attention: bool = False
    no_flat_attention: bool = False
    no_narrow_weights: bool = False
    flash_attention_recompute: bool = False
    no_flash_attention_recompute: bool = False
    flash_attention_fast_softmax: bool = False
    sdp_on_bf16: bool = False

    def optimize_options(self) -> OptimizeOptions:
        """Return the keyword arguments for `optimize`, and set torch's precision.

        It refuses an absent device or an impossible mode, so call it before loading a model.
        """
        mode = backends.of(backends.choose(self.device)).graphs.resolve_mode(self.graphs)
        set_precision(self.sdp_on_bf16)
        recompute = None  # the back end decides
        if self.no_flash_attention_recompute:
            recompute = False
        elif self.flash_attention_recompute:
            recompute = True
        return {
            "device": self.device,
            "dtype": torch.bfloat16 if self.bf16 else torch.float32,
            "graphs": mode,
            "flat_attention": not self.no_flat_attention,
            "narrow_weights": not self.no_narrow_weights,
            "use_flash_attention": not self.no_flash_attention,
            "flash_attention_recompute": recompute,
            "flash_attention_fast_softmax": self.flash_attention_fast_softmax,
        }


def builds_graphs(options: OptimizeOptions) -> bool:
    """Whether each new shape is expensive for a model that is optimized with these options."""
    return options["graphs"] != "off" or backends.of(backends.choose(options["device"])).graphs.is_lazy


def set_precision(sdp_on_bf16: bool, allow_tf32: bool = False) -> None:
    """Allow torch, in this whole process, the lower precision that these flags ask for."""
    if sdp_on_bf16:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # despite its module, it holds on every device
    if allow_tf32:
        torch.set_float32_matmul_precision("high")
