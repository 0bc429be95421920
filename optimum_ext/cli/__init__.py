"""The commands. Parsing imports no torch, so `--help` is quick and Gaudi's mode can still be set."""

import argparse
import importlib
import io
import os
import sys
import warnings

from ..errors import OptimumExtError

COMMANDS = {
    "image-to-text": "answer a question about images",
    "clip": "rank labels for images, or embed images and texts",
    "text-to-image": "generate images from prompts",
    "train": "train a LoRA for a vision-language model, SDXL or Sana, or fine-tune SDXL",
    "spawn": "run a script on several cards",
    "fp8": "merge FP8 measurements, or check FP8 against bf16",
    "doctor": "check this machine and its card against stock",
    "bench": "time this package beside stock",
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0] not in COMMANDS:
        parser = argparse.ArgumentParser(prog="optimum-ext")
        commands = parser.add_subparsers(required=True, metavar="COMMAND")
        for name, summary in COMMANDS.items():
            commands.add_parser(name, help=summary)
        parser.parse_args(argv)
    command = importlib.import_module(f".{argv[0].replace('-', '_')}", __name__)
    parser = argparse.ArgumentParser(prog=f"optimum-ext {argv[0]}", description=command.__doc__)
    command.add_arguments(parser)
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer or a file name may hold what the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if os.environ.get("RANK", "0") != "0":
        warnings.filterwarnings("ignore", "optimum_ext")  # rank 0 gives the same ones
    try:
        return command.run(parser.parse_args(argv[1:])) or 0
    except (OptimumExtError, OSError) as error:
        print(f"error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
