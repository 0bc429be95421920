"""The flags that the four commands for images and videos share, and their checks."""

import os
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..errors import OptimumExtError, warn
from ..options import SCHEDULERS
from . import console, flags
from .flags import non_negative_int

_QUANT_MODES = {"disable": None, "measure": "maxabs_measure", "quantize": "maxabs_quant", "quantize-mixed": None}
_SIDE = flags.at_most(flags.MAX_SIDE, non_negative_int)


def _add_shared_flags(parser: ArgumentParser, model: str | None, prompt: str | None) -> None:
    """Add the flags of all four commands. `model` and `prompt` are defaults; with None, the user must give one."""
    add = parser.add_argument
    add("--model_name_or_path", default=model, required=not model, help="a hub name, a folder or a .safetensors file")
    flags.add_checkpoint_flags(add)
    add("--prompts", nargs="+", default=[prompt] if prompt else None)
    add("--prompts_file", help="one prompt a line; replaces --prompts")
    add("--negative_prompts", nargs="+", help="one for all prompts, or one for each")
    add("--batch_size", type=flags.batch_size, default=1, help="results a call on each card")
    add("--height", action=flags.Noted, type=_SIDE, default=0, help="0 is the model's own")
    add("--width", action=flags.Noted, type=_SIDE, default=0, help="0 is the model's own")
    add("--scheduler", choices=SCHEDULERS, help="default: ddim where that suits the model, or else its own")
    add(
        "--timestep_spacing",
        choices=["linspace", "leading", "trailing"],
        help="default: the checkpoint's; linspace for the default ddim",
    )
    own_default = "default: %(default)s; for editing models, Flux 2 and Z-Image, the model's own"
    add("--num_inference_steps", action=flags.Noted, type=flags.count, default=50, help=own_default)
    add("--guidance_scale", action=flags.Noted, type=flags.number, default=7.5, help=own_default)
    add("--eta", type=flags.number, default=0.0, help="DDIM's noise")
    add("--seed", type=flags.seed, default=42, help="result k, counted from 0, is drawn from seed + k")
    add("--lora_id", action=flags.Once, help="a LoRA to load: a hub name, a folder or a file")
    add("--lora_scale", type=flags.number, help="its strength (default: 1)")
    add("--use_habana", action="store_true", help="--device hpu")
    add("--gaudi_config_name", help="replaced by --bf16; giving it prints a warning")
    add("--quant_mode", choices=_QUANT_MODES, help="FP8 with a shipped config, unless QUANT_CONFIG names one")
    add("--distributed", action="store_true", help="split the prompts over the launcher's ranks")
    add("--use_distributed_cfg", action="store_true", help="run the two guidance passes on two ranks")
    add("--context_parallel_size", type=flags.positive_int, default=1, help="ranks that share one result's tokens")
    add("--graph_dir", help="load compiled graphs from this folder if it has them, and save new ones to it")
    add(
        "--throughput_warmup_steps", type=non_negative_int, default=3, help="denoising steps left out of the throughput"
    )
    add("--profiling_warmup_steps", type=non_negative_int, default=0, help="denoising steps before the profiler starts")
    add("--profiling_steps", type=non_negative_int, default=0, help="denoising steps to trace, into the output folder")
    add("--pipeline_save_dir", help="also save the pipeline, with its adapters merged")
    flags.add_step_cache_flags(parser)
    flags.add_device_flags(parser)
    flags.add_always_on(
        parser, {"--optimize": "the pipeline is optimized", "--use_cpu_rng": "noise is drawn on the CPU"}
    )


def add_image_flags(parser: ArgumentParser) -> None:
    _add_shared_flags(parser, "CompVis/stable-diffusion-v1-4", "An image of a squirrel in Picasso style")
    add = parser.add_argument
    add("--prompts_2", nargs="+", help="for the second text encoder of SDXL, SD3 and Flux")
    add("--prompts_3", nargs="+", help="for the third of SD3")
    add("--negative_prompts_2", nargs="+")
    add("--negative_prompts_3", nargs="+")
    add("--use_compel", action="store_true", help="weight prompts as in 'a cat++'; needs the extra compel")
    add(
        "--true_cfg_scale",
        type=flags.amount,
        help="guidance by --negative_prompts, for Qwen-Image (4) and Flux (1)",
    )
    add("--num_images_per_prompt", type=flags.count, default=1)
    add("--use_freeu", action="store_true", help="FreeU; the UNet then runs without graphs")
    add("--use_zero_snr", action="store_true", help="rescale the schedule to zero terminal SNR")
    add("--strength", action=flags.Noted, type=flags.number, help="how far to move from the given image, from 0 to 1")
    add("--mask_image", action=flags.Once, help="white where the given image is to be painted over")
    add("--unet_adapter_name_or_path", help="a PEFT adapter to merge into the UNet")
    add("--text_encoder_adapter_name_or_path", help="a PEFT adapter to merge into the text encoder")
    add("--output_type", choices=["pil", "np"], default="pil", help="np saves nothing")
    add("--image_save_dir", default="./stable-diffusion-generated-images")
    flags.add_refused(parser, {"--ldm3d": "LDM3D is not a supported family"})


def add_video_flags(parser: ArgumentParser, folder: str, frames: int) -> None:
    _add_shared_flags(parser, None, None)
    add = parser.add_argument
    add("--num_videos_per_prompt", dest="num_images_per_prompt", metavar="N", type=flags.count, default=1)
    add("--num_frames", type=flags.at_most(4096), default=frames, help="Wan takes one more than a multiple of 4")
    add("--fps", type=flags.at_most(240), default=16)
    add("--lora_id_2", action=flags.Once, help="a LoRA for Wan 2.2's second transformer; --lora_id is for the first")
    add("--gif", action="store_true", help="write a GIF in place of an MP4")
    add("--save_frames_as_images", action="store_true", help="also write each frame as a PNG")
    add("--output_type", choices=["mp4", "pil", "np"], default="mp4", help="pil is the same as mp4; np saves nothing")
    add("--video_save_dir", dest="image_save_dir", metavar="FOLDER", default=folder)


def _check_flags(args: Namespace) -> None:
    if args.quant_mode == "quantize-mixed":
        raise OptimumExtError("--quant_mode quantize-mixed is not supported. Use quantize, with a blocklist.")
    if args.use_habana and args.device not in ("auto", "hpu"):
        raise OptimumExtError(f"--use_habana and --device {args.device} disagree. Give one of them.")
    if not (args.prompts or args.prompts_file):
        raise OptimumExtError("Give --prompts or --prompts_file. Wan, the one family for videos, needs a prompt.")
    if getattr(args, "strength", None) is not None and not 0 < args.strength <= 1:
        raise OptimumExtError("--strength must be at most 1, and leave at least one of --num_inference_steps.")
    if args.lora_scale is not None and not (args.lora_id or getattr(args, "lora_id_2", None)):
        raise OptimumExtError("--lora_scale needs --lora_id.")
    flags.check_step_cache_flags(args)
    if bool(args.height) != bool(args.width):
        warn("--height and --width count only together, so the model's own size is used.")
        args.height = args.width = 0
    if args.gaudi_config_name:
        warn("--gaudi_config_name has no effect: there is no autocast to configure. Use --bf16.")
    if args.output_type == "np":
        warn("--output_type np saves nothing.")


def resolve_flags(args: Namespace, recipe_folder: Path | None = None) -> None:
    """Check and settle the flags, and set Gaudi's environment to suit. Call it before torch is imported."""
    _check_flags(args)
    args.output_type = "np" if args.output_type == "np" else "pil"
    args.device = "hpu" if args.use_habana else args.device
    quant_config = os.environ.get("QUANT_CONFIG") or _QUANT_MODES.get(args.quant_mode)
    args.quant_config = None if args.quant_mode == "disable" else quant_config
    has_collectives = not args.distributed or args.use_distributed_cfg or args.context_parallel_size > 1
    flags.resolve_graph_mode(args, fp8=bool(args.quant_config), sharding=has_collectives, recipe_folder=recipe_folder)


def run(args: Namespace) -> None:
    with tempfile.TemporaryDirectory(prefix="optimum-ext-recipes-") as empty_folder:
        # Gaudi's recipe cache starts empty, so that the saved folder holds only this pipeline's recipes.
        resolve_flags(args, recipe_folder=Path(empty_folder) if args.graph_dir else None)
        from .. import backends
        from ..tasks.diffusion import config, generate_media

        if "dtype" in args:
            on_card = backends.of(backends.choose(args.device)).device.is_accelerator
            wants_bf16 = on_card if args.dtype is None else args.dtype != "fp32"
            args.bf16 = args.bf16 or wants_bf16
        args.video = flags.to_config(config.VideoConfig, args) if "num_frames" in args else None
        result = generate_media.run(flags.to_config(config.DiffusionConfig, args))
    if result:
        print(f"{result.count} {result.noun}(s) in {result.folder}\n")
        print(console.describe_device(result.report))
        if args.step_cache:
            print(f"skipped steps: {result.report.skipped_steps}")
        print(f"{result.noun}s/s:      {result.throughput:.3f}")
