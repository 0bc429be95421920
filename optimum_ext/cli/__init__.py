"""The commands. Parsing imports no torch, so `--help` is quick and Gaudi's mode can still be set."""

import argparse
import importlib
import io
import os
import sys
import warnings
from typing import NoReturn

from .. import __version__
from ..errors import OptimumExtError, cause_of, is_out_of_memory
from ..launch import mpi_and_slurm
from . import console

COMMANDS = {
    "image-to-text": "answer a question about images",
    "clip": "rank labels for images, or embed images and texts",
    "text-to-image": "generate images from prompts",
    "image-to-image": "redraw or edit images by prompts",
    "text-to-video": "generate videos from prompts",
    "image-to-video": "generate videos from first frames and prompts",
    "serve": "serve a model to OpenAI's clients",
    "train": "train a LoRA for a vision-language model, SDXL or Sana, or fine-tune SDXL",
    "spawn": "run a script on several cards",
    "fp8": "merge FP8 measurements, or check FP8 against bf16",
    "doctor": "check this machine and its card against stock",
    "verify": "compare answers and speed with stock, on your own model and data",
    "bench": "time this package beside stock",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Exit with the error in one line: the usage of a hundred flags would bury it."""
        self.exit(2, f"error: {message}. See {self.prog} --help.\n")


def main(argv: list[str] | None = None) -> int:
    """Run a command and return its exit code. Errors that the user can fix are printed without a traceback."""
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0] not in COMMANDS:
        parser = argparse.ArgumentParser(prog="optimum-ext")
        parser.add_argument("--version", action="version", version=f"optimum-ext {__version__}")
        commands = parser.add_subparsers(title="commands", metavar="COMMAND")
        for name, summary in COMMANDS.items():
            commands.add_parser(name, help=summary)
        parser.parse_args(argv)
        parser.print_help()
        return 2
    command = importlib.import_module(f".{argv[0].replace('-', '_')}", __name__)
    parser = _Parser(prog=f"optimum-ext {argv[0]}", description=command.__doc__)
    command.add_arguments(parser)
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer or a file name may hold what the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        if argv[0] != "spawn":  # which may itself be started once a node
            mpi_and_slurm.set_torch_variables()
        if os.environ.get("RANK", "0") != "0":
            warnings.filterwarnings("ignore", "optimum_ext")  # rank 0 gives the same ones
        with console.showing_log():
            words = getattr(command, "complete_words", list)(argv[1:])
            return command.run(parser.parse_args(words)) or 0
    except (OptimumExtError, OSError) as error:
        print(f"error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        print(f"error: Out of memory. Lower the batch size or the image size. {cause_of(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
