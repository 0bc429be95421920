"""Compare this package's results and speed with stock's, on your own model and a sample of your data.

Put `verify` before an image-to-text, clip, text-to-image or image-to-image command. Without its name, the model tells
which.
"""

import contextlib
import json
import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import OptimumExtError, cause_of, warn
from ..io import files, folders
from . import clip, console, flags, image_and_video, image_to_image, image_to_text, text_to_image, verify_report

if TYPE_CHECKING:
    from ..tasks.verify.workload import Workload

_TASKS = {
    "image-to-text": image_to_text,
    "clip": clip,
    "text-to-image": text_to_image,
    "image-to-image": image_to_image,
}
# The tasks' flags that say what to write, or how to time it.
_UNUSED = (
    "output_file output_dir retry_failed warmup n_iterations max_input_tokens query top_k image_save_dir "
    "pipeline_save_dir graph_dir output_type throughput_warmup_steps profiling_warmup_steps profiling_steps"
)


def add_arguments(parser: ArgumentParser) -> None:
    tasks = parser.add_subparsers(dest="task", required=True)
    for name, command in _TASKS.items():
        task = tasks.add_parser(name, help=f"takes the flags of {name}")
        add = task.add_argument_group("verify").add_argument
        add("--num_samples", type=flags.at_most(4096), help="how many of the inputs to run (default: 8, 32 or 2)")
        add("--reference_device", default="cpu", help="where the reference, stock in fp32, runs (default: cpu)")
        add("--json", nargs="?", const="-", metavar="FILE", help="write everything to FILE, or print only that")
        command.add_arguments(task)
        task.set_defaults(defaults={flag: task.get_default(flag) for flag in _UNUSED.split()})


def complete_words(words: list[str]) -> list[str]:
    """Put the task's name first, if the user gave a model and left it out."""
    if not words or not words[0].startswith("-"):
        return words
    parser = ArgumentParser(prog="optimum-ext verify", add_help=False)
    parser.add_argument("--model_name_or_path")
    parser.add_argument("--revision")
    parser.add_argument("--token")
    given, _ = parser.parse_known_args(words)
    if given.model_name_or_path:
        return [_task_of(given.model_name_or_path, given.revision, given.token), *words]
    return words if {"-h", "--help"} & set(words) else ["image-to-text", *words]  # which asks for the model


def _task_of(name: str, revision: str | None, token: str | None) -> str:
    """Tell a checkpoint's task from its files. Gaudi's mode is not set yet, so this must not import torch."""
    if name.lower().endswith(".safetensors") and not os.path.isdir(name):
        return "text-to-image"
    try:
        config_file = _checkpoint_file(name, "config.json", revision, token)
    except OptimumExtError:
        with contextlib.suppress(OptimumExtError):
            _checkpoint_file(name, "model_index.json", revision, token)
            return "text-to-image"
        raise
    config = files.read_json(config_file, "model's config")
    has_head = any("For" in architecture for architecture in config.get("architectures") or ())
    return "clip" if "vision_config" in config and not has_head else "image-to-text"


def _checkpoint_file(name: str, file_name: str, revision: str | None, token: str | None) -> Path:
    if os.path.isdir(name):
        if not Path(name, file_name).is_file():
            raise OptimumExtError(f"The model folder {name} has no {file_name}.")
        return Path(name, file_name)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file_name, revision=revision, token=token))
    except Exception as error:  # the hub and its HTTP client raise their own exception types
        raise OptimumExtError(f"There is no model folder {name}, and the hub says: {cause_of(error)}") from error


def run(args: Namespace) -> int:
    if unused := [f"--{flag}" for flag, default in args.defaults.items() if getattr(args, flag, None) != default]:
        warn(f"verify saves no results and does its own timing, so it does not use {', '.join(unused)}.")
    prints_only_json = args.json == "-"
    if args.json and not prints_only_json:
        _check_json_path(args)
    # Libraries print too, and must not spoil the JSON.
    with contextlib.redirect_stdout(sys.stderr) if prints_only_json else contextlib.nullcontext():
        workload = {"image-to-text": _answers, "clip": _embeddings}.get(args.task, _images)(args)
        from ..tasks.verify import comparison

        outcome = comparison.run(workload, args.reference_device)
    if outcome is None:
        return 0  # a failure here would end the other ranks before rank 0 has reported
    findings, report = outcome
    if prints_only_json:
        print(json.dumps(findings.as_json(), indent=2))
    else:
        print(f"{console.describe_device(report)}\n{verify_report.describe(findings)}")
    if args.json and not prints_only_json:
        folders.set_aside_file(args.json)
        files.write_json(args.json, findings.as_json())
    return 1 if findings.disagreement else 0


def _check_json_path(args: Namespace) -> None:
    if os.path.isdir(args.json):
        raise OptimumExtError(f"--json {args.json} is a folder. Name a file.")
    files.make_folder(Path(args.json).parent)


def _answers(args: Namespace) -> "Workload":
    image_to_text.resolve_inputs(args)
    image_to_text.check_answer_flags(args)
    flags.resolve_graph_mode(args, sharding="CROSS_RANK" in os.environ)
    from ..tasks.image_to_text import ImageToTextConfig
    from ..tasks.jobs.answer_rows import default_batch_size
    from ..tasks.verify.answers import AnswerWorkload

    args.batch_size = args.batch_size or default_batch_size(args.device)
    return AnswerWorkload(flags.to_config(ImageToTextConfig, args), args.num_samples)


def _embeddings(args: Namespace) -> "Workload":
    clip.check_model_flags(args)
    flags.resolve_graph_mode(args)
    from ..tasks.embeddings.encoder import ClipConfig
    from ..tasks.verify.embeddings import EmbeddingWorkload

    return EmbeddingWorkload(flags.to_config(ClipConfig, args), args.num_samples)


def _images(args: Namespace) -> "Workload":
    if args.task == "text-to-image":
        text_to_image.resolve_inputs(args)
    image_and_video.resolve_flags(args)
    from ..tasks.diffusion.config import DiffusionConfig
    from ..tasks.verify.images import ImageWorkload

    return ImageWorkload(flags.to_config(DiffusionConfig, args), args.num_samples)
