"""The flags that the commands share."""

import dataclasses
import json
import math
import os
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..errors import OptimumExtError, warn
from ..io.json_types import JsonObject
from ..launch import gaudi_environment, spawn
from ..options import GRAPH_MODES, STEP_CACHE_THRESHOLDS

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Config = TypeVar("Config", bound="DataclassInstance")


def non_negative_int(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def at_most(limit: int, parse: Callable[[str], int] = positive_int) -> Callable[[str], int]:
    """Return an argument type that refuses what `parse` does, and numbers above `limit`."""

    def number(text: str) -> int:
        if parse(text) > limit:
            raise ArgumentTypeError(f"{text} is past the limit of {limit:,}")
        return int(text)

    return number


batch_size = at_most(65536)
MAX_SIDE = 16384
image_side = at_most(MAX_SIDE)  # in pixels
count = at_most(1_000_000)  # of things that are all listed in memory at once


def seed(text: str) -> int:
    if non_negative_int(text) >= 2**32:
        raise ArgumentTypeError(f"{text!r} is not below 2**32")
    return int(text)


def number(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ArgumentTypeError(f"{text!r} is not a finite number")
    return float(text)


def amount(text: str) -> float:
    """Parse a finite number from 0 up. argparse shows this function's name in its errors, as it does `share`'s."""
    if not 0 <= float(text) < math.inf:
        raise ArgumentTypeError(f"{text!r} is not a number from 0 up")
    return float(text)


def rate(text: str) -> float:
    """Parse a finite number above 0."""
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def add_frame_flags(add: Callable[..., object]) -> None:
    add("--fps", type=rate, help="frames that the model sees of each second of a video (default: the checkpoint's)")
    add("--max_frames", type=at_most(4096), help="of one video, spread over its length (default: the checkpoint's)")


def share(text: str) -> float:
    """Parse a number from 0 to 1."""
    if not 0 <= float(text) <= 1:
        raise ArgumentTypeError(f"{text!r} is not between 0 and 1")
    return float(text)


def json_object(text: str) -> JsonObject:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ArgumentTypeError(f"not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ArgumentTypeError('must be a JSON object, such as {"do_image_splitting": false}')
    return value


def boolean(text: str) -> bool:
    """Parse true or false, in the spellings that transformers' scripts take."""
    if text.lower() not in ("true", "false", "yes", "no", "1", "0"):
        raise ArgumentTypeError(f"{text!r} is not True or False")
    return text.lower() in ("true", "yes", "1")


def add_always_on(parser: ArgumentParser, flags: dict[str, str]) -> None:
    """Accept optimum-habana's switches for what is always on here. `flags` maps each to what that is."""
    group = parser.add_argument_group("accepted for optimum-habana's commands")
    for flag, meaning in flags.items():
        group.add_argument(flag, action="store_true", help=f"always on: {meaning}")


class Once(Action):
    """Stores a flag's value, and refuses a second one, which argparse would let replace the first."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: object, option_string: str | None = None
    ) -> None:
        if getattr(namespace, self.dest, None) is not None:
            parser.error(f"{option_string} takes one value, and was given twice")
        setattr(namespace, self.dest, values)


class Noted(Action):
    """Stores a flag's value, and adds its name to `given_flags`, so that a value is told from an equal default."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: object, option_string: str | None = None
    ) -> None:
        setattr(namespace, self.dest, values)
        namespace.given_flags = getattr(namespace, "given_flags", frozenset()) | {self.dest}


class _Refuse(Action):
    def __call__(self, parser: ArgumentParser, *_: object, **__: object) -> None:
        parser.exit(2, f"error: {self.option_strings[0]} is {self.help}.\n")


def add_refused(parser: ArgumentParser, flags: dict[str, str]) -> None:
    """Refuse optimum-habana's unsupported flags by name. `flags` maps each to the reason."""
    group = parser.add_argument_group("known, but refused")
    for flag, reason in flags.items():
        group.add_argument(flag, nargs="*", action=_Refuse, help=f"not supported: {reason}", metavar="")


SINGLE_FILE_CONFIG = "for one .safetensors file: a folder or hub name with its configs (default: diffusers' guess)"


def add_checkpoint_flags(add: Callable[..., Action]) -> None:
    add("--variant", help="of the checkpoint's files, such as fp16")
    add("--single_file_config", help=SINGLE_FILE_CONFIG)


def add_step_cache_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("step cache", "Skip denoising steps that add little. The image changes.")
    add = group.add_argument
    add("--step_cache", choices=STEP_CACHE_THRESHOLDS, help="diffusers' first-block cache or MagCache (default: none)")
    defaults = ", ".join(f"{threshold} for {kind}" for kind, threshold in STEP_CACHE_THRESHOLDS.items())
    add("--step_cache_threshold", type=amount, help=f"a higher one skips more (default: {defaults})")
    add("--mag_ratios", nargs="+", type=rate, metavar="RATIO", help="from MagCache's calibration; FLUX.1 needs none")


def check_step_cache_flags(args: Namespace) -> None:
    if args.step_cache_threshold is not None and not args.step_cache:
        raise OptimumExtError("--step_cache_threshold needs --step_cache.")
    if args.mag_ratios and args.step_cache != "mag":
        raise OptimumExtError("--mag_ratios needs --step_cache mag.")


def add_draft_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("drafts", "Check several guessed tokens in a pass. Only the speed changes.")
    add = group.add_mutually_exclusive_group().add_argument
    add("--prompt_lookup_num_tokens", type=positive_int, metavar="N", help="guess up to N tokens from the text so far")
    add("--assistant_model", help="guess with a small model that has the same vocabulary: a hub name or a folder")


def add_device_flags(parser: ArgumentParser, graphs: bool = True) -> None:
    """Add the flags for the device and attention, and with `graphs` those that only inference takes."""
    add = parser.add_argument_group("device").add_argument
    add("--device", default="auto", help="auto (Gaudi, CUDA, Ascend, then the CPU), hpu, cuda, npu or cpu")
    add("--use_flash_attention", action="store_true", help="always on, unless --no_flash_attention is given")
    add("--no_flash_attention", action="store_true", help="plain matmul and softmax in place of fused attention")
    add("--sdp_on_bf16", action="store_true", help="let torch's own math attention reduce in bf16")
    add("--local_rank", type=int, help="passed by DeepSpeed's own launcher, which also sets LOCAL_RANK")
    if not graphs:
        return
    add("--bf16", action="store_true", help="hold the weights in bf16 instead of fp32")
    add("--graphs", choices=GRAPH_MODES, help="default: auto")
    add("--use_hpu_graphs", action="store_true", help="--graphs capture, and PT_HPU_LAZY_MODE=1 unless it is set")
    add("--torch_compile", action="store_true", help="--graphs compile, and PT_HPU_LAZY_MODE=0 unless it is set")
    add("--no_flat_attention", action="store_true", help="copy and pad each row's keys when generating")
    add("--no_narrow_weights", action="store_true", help="keep no 16-bit copies of fp32 weights on a CPU")
    add("--flash_attention_recompute", action="store_true", help="FusedSDPA's memory-saving mode, always (Gaudi)")
    add("--no_flash_attention_recompute", action="store_true", help="never; by default long queries use it")
    add("--flash_attention_fast_softmax", action="store_true", help="FusedSDPA's cheaper, coarser softmax (Gaudi)")


def resolve_graph_mode(
    args: Namespace, fp8: bool = False, sharding: bool = True, recipe_folder: Path | None = None
) -> None:
    """Resolve `args.graphs`, and set Gaudi's environment to suit. Call it before torch is imported."""
    requested = {args.graphs, "capture" if args.use_hpu_graphs else None, "compile" if args.torch_compile else None}
    requested.discard(None)
    if len(requested) > 1:
        raise OptimumExtError("--graphs, --use_hpu_graphs and --torch_compile disagree. Give one of them.")
    if args.use_flash_attention and args.no_flash_attention:
        raise OptimumExtError("--use_flash_attention and --no_flash_attention disagree. Give one of them.")
    if args.flash_attention_recompute and args.no_flash_attention_recompute:
        raise OptimumExtError("--flash_attention_recompute and --no_flash_attention_recompute disagree. Give one.")
    args.graphs = requested.pop() if requested else "auto"
    wants_lazy = args.graphs == "capture" or os.environ.get("PT_HPU_LAZY_MODE") == "1"
    if wants_lazy and args.device.lower().startswith(("auto", "hpu")) and gaudi_environment.lacks_lazy_mode():
        warn("Lazy mode and HPU graphs need Intel's build of torch. This one is upstream's, so torch.compile is used.")
        args.graphs = "off" if args.graphs == "off" else "compile"
        os.environ["PT_HPU_LAZY_MODE"] = "0"
    if args.graphs in ("capture", "compile"):
        os.environ.setdefault("PT_HPU_LAZY_MODE", "1" if args.graphs == "capture" else "0")
    variables = spawn.FP8_ENVIRONMENT if fp8 or os.environ.get("QUANT_CONFIG") else {}
    if sharding and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        variables = {**variables, **spawn.SHARDING_ENVIRONMENT}
    for name, value in variables.items():
        os.environ.setdefault(name, value)
    gaudi_environment.enable_recipe_cache(recipe_folder)


def to_config(config_class: type[Config], args: Namespace) -> Config:
    """Build a dataclass from the flags that have its fields' names. A command may lack one that has a default."""
    names = [field.name for field in dataclasses.fields(config_class)]
    return config_class(**{name: getattr(args, name) for name in names if hasattr(args, name)})
