"""Serve a chat model, CLIP or a diffusion pipeline to OpenAI's clients."""

import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING

from ..errors import OptimumExtError, require
from . import console, flags
from .flags import non_negative_int, positive_int

if TYPE_CHECKING:
    from ..reporting import Report
    from ..server.config import ServeConfig

KEY_VARIABLE = "OPTIMUM_EXT_API_KEY"


def _size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch("([0-9]+)x([0-9]+)", text.lower())):
        raise ArgumentTypeError(f"{text!r} is not a size such as 1024x768")
    return flags.image_side(match[1]), flags.image_side(match[2])


def _adapter(text: str) -> tuple[str, str]:
    name, _, source = text.partition("=")
    if not (name and source):
        raise ArgumentTypeError(f"{text!r} is not NAME=PATH, with a folder or a hub name as the path")
    return name, source


def _host(text: str) -> str:
    if not re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\])(:[0-9]+)?", text):
        raise ArgumentTypeError(f"{text!r} is not a host such as images.example.com, with or without a port")
    return text.lower()


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model_name_or_path", required=True, help="a hub name or a folder")
    add("--served_model_name", help="what clients call it (default: --model_name_or_path)")
    add("--token", help="a hub token")
    add("--lora_id", action=flags.Once, help="an adapter to merge: a hub name or a folder")
    add(
        "--lora_modules",
        nargs="+",
        action="extend",
        type=_adapter,
        default=[],
        metavar="NAME=PATH",
        help="LoRAs to serve beside a chat model; a request's model chooses one",
    )
    add("--host", default="127.0.0.1", help="any address but loopback needs --api_key or --no_api_key")
    add("--port", type=flags.at_most(65535, non_negative_int), default=8000, help="0 takes a free one")
    add("--api_key", help=f"what clients must send; other users cannot read it from {KEY_VARIABLE}, the default")
    add("--no_api_key", action="store_true", help="let anyone who can reach --host use the model")
    add("--allowed_image_hosts", nargs="+", type=_host, default=[], metavar="HOST", help="where URLs may lead")

    add = parser.add_argument_group("limits").add_argument
    add("--max_batch_size", type=flags.at_most(1024), help="rows at a time (default: 16; for chat on a card, 256)")
    add("--max_queue", type=non_negative_int, default=64, help="requests that may be open beyond that")
    add("--max_body_bytes", type=positive_int, default=32 << 20, help="of a request, and of an image that is fetched")
    add("--max_images", type=non_negative_int, default=8, help="in a request, with its videos")
    add("--max_pixels", type=positive_int, default=50_000_000, help="of a request's images, and of all being decoded")
    add("--max_input_bytes", type=positive_int, default=4 << 30, help="of open requests' processed images; more wait")
    add("--shutdown_timeout", type=flags.amount, default=25, help="seconds that open requests get after SIGTERM")

    add = parser.add_argument_group("chat").add_argument
    add(
        "--max_model_len",
        type=positive_int,
        help="tokens of a prompt and its answer (default: the model's, up to 8192)",
    )
    add("--kv_cache_bytes", type=positive_int, help="the KV pool's size on each card (default: what is free)")
    add("--processor_kwargs", type=flags.json_object, default={}, help="JSON keywords for the model's processor")
    flags.add_frame_flags(add)

    add = parser.add_argument_group("images").add_argument
    add("--image_sizes", nargs="+", type=_size, default=[], metavar="WxH", help="to offer; the first is the default")
    add("--num_inference_steps", type=flags.count, help="unless a request says (default: the pipeline's)")
    add("--guidance_scale", type=flags.amount, help="unless a request says (default: the pipeline's)")
    add("--true_cfg_scale", type=flags.amount, help="the same, for Qwen-Image and Flux")
    flags.add_checkpoint_flags(add)
    flags.add_step_cache_flags(parser)
    flags.add_draft_flags(parser)
    flags.add_device_flags(parser)


def _config(args: Namespace) -> "ServeConfig":
    """Return the server's config, or name the extra to install."""
    for module in ("fastapi", "uvicorn", "prometheus_client", "python_multipart", "llguidance"):
        require(module, "serve")
    from ..server.config import ServeConfig

    return flags.to_config(ServeConfig, args)


def defaults_on_a_free_port() -> "ServeConfig":
    """Return the default config, on a free port, for the benchmark."""
    parser = ArgumentParser()
    add_arguments(parser)
    return _config(parser.parse_args(["--model_name_or_path", "model", "--port", "0"]))


def run(args: Namespace) -> None:
    args.api_key = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    if args.api_key is not None and not re.fullmatch("[!-~]+", args.api_key):
        raise OptimumExtError("The API key must be printable ASCII with no spaces, and not empty.")
    if args.api_key and args.no_api_key:
        raise OptimumExtError(f"--no_api_key disagrees with the key in --api_key or {KEY_VARIABLE}. Give one of them.")
    flags.check_step_cache_flags(args)
    flags.resolve_graph_mode(args)
    config = _config(args)
    from ..server import lifecycle

    def announce(report: "Report", url: str) -> None:
        print(console.describe_device(report))
        print(f"Serving {config.model_name} at {url}", flush=True)

    lifecycle.run(config, on_ready=announce)
