"""Time this package beside stock on the device at hand. Results are checked for equality first."""

import importlib
import importlib.metadata
import sys
from argparse import ArgumentParser, Namespace

from ..errors import OptimumExtError
from ..io import files
from . import flags, train

FORMAT_VERSION = 1
WORKLOADS = {  # name: the module of `bench` that holds it
    "answer": "generation",
    "answer-bf16": "generation",
    "follow-up": "generation",
    "many": "generation",
    "clip": "embedding",
    "llava-7b": "generation",
    "sd15": "diffusion",
    "sdxl": "diffusion",
    "saved-graphs": "diffusion",
    "train": "training",
}
_TOO_LARGE_FOR_A_CPU = ("llava-7b", "sdxl")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help=f"any of {', '.join(WORKLOADS)} (default: all that suit the device)",
    )
    add("--model_name_or_path", help="your own model, for the workloads named")
    add("--repeats", type=flags.positive, default=3, help="timed runs of each side")
    add("--compiled_stock", action="store_true", help="also time stock under torch.compile")
    add("--json", metavar="FILE", help="also write the figures here")
    flags.add_device_flags(parser)


def run(args: Namespace) -> None:
    if unknown := set(args.workloads) - WORKLOADS.keys():
        raise OptimumExtError(f"Unknown workload {', '.join(sorted(unknown))}. Choose from {', '.join(WORKLOADS)}.")
    if args.model_name_or_path and not args.workloads:
        raise OptimumExtError("Name the workloads that suit your model, as in: bench answer --model_name_or_path NAME.")
    flags.settle_mode(args)
    from .. import backends
    from ..bench import harness

    setup = harness.Setup(
        {**flags.optimize_options(args), "quant_config": False},
        args.model_name_or_path,
        args.repeats,
        args.compiled_stock,
    )
    setup.training_flags = train.parse
    versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "diffusers")}
    device = f"{setup.device} ({backends.of(setup.device).card()}), {str(setup.dtype).removeprefix('torch.')}"
    print(f"{device}; {', '.join(f'{name} {version}' for name, version in versions.items())}\n", flush=True)
    rows = []
    unsuited: list[str] = [*_TOO_LARGE_FOR_A_CPU] if setup.on_cpu else []
    unsuited += ["saved-graphs"] if backends.of(setup.device).saves != "packages" else []
    for name in args.workloads or [name for name in WORKLOADS if name not in unsuited]:
        print(f"timing {name}", file=sys.stderr)
        home = importlib.import_module(f"..bench.{WORKLOADS[name]}", __package__)
        rows += harness.measure(name, getattr(home, name.replace("-", "_"))(setup), setup)
        if args.json:
            files.write_json(args.json, {"format_version": FORMAT_VERSION, "device": device, **versions, "rows": rows})
    print(harness.table(rows))
