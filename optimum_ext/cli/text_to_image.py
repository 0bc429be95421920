"""Generate images with Stable Diffusion, SDXL, Sana or Flux. The family is read from the checkpoint."""

import os
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..errors import OptimumExtError, warn
from ..options import SCHEDULERS
from . import flags
from .flags import natural

_QUANT_MODES = {"disable": None, "measure": "maxabs_measure", "quantize": "maxabs_quant", "quantize-mixed": None}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model_name_or_path", default="CompVis/stable-diffusion-v1-4", help="a hub name or a folder")
    add("--prompts", nargs="+", default=["An image of a squirrel in Picasso style"])
    add("--prompts_file", help="one prompt a line; replaces --prompts")
    add("--prompts_2", nargs="+", help="for the second text encoder of SDXL and Flux")
    add("--negative_prompts", nargs="+", help="one for all prompts, or one for each")
    add("--negative_prompts_2", nargs="+")
    add("--num_images_per_prompt", type=flags.count, default=1)
    add("--batch_size", type=flags.batch, default=1, help="images a call on each card")
    add("--height", type=flags.at_most(flags.MAX_SIDE, natural), default=0, help="default: the model's own")
    add("--width", type=flags.at_most(flags.MAX_SIDE, natural), default=0, help="default: the model's own")
    add("--scheduler", choices=SCHEDULERS, help="default: ddim, but the checkpoint's own for Sana and Flux")
    add("--timestep_spacing", choices=["linspace", "leading", "trailing"], help="default: linspace, with --scheduler")
    add("--num_inference_steps", type=flags.count, default=50)
    add("--guidance_scale", type=float, default=7.5)
    add("--eta", type=float, default=0.0, help="DDIM's noise")
    add("--seed", type=flags.seed, default=42, help="image k, counted from 0, is drawn from seed + k")
    add("--use_freeu", action="store_true", help="FreeU; the UNet then runs without graphs")
    add("--use_zero_snr", action="store_true", help="rescale the schedule to zero terminal SNR")
    add("--base_image", help="an image to start from; with --mask_image, to paint into")
    add("--mask_image", help="white where --base_image is to be painted over")
    add("--strength", type=float, help="how far to move from --base_image, from 0 to 1")
    add("--control_image", help="turns ControlNet on")
    add("--controlnet_model_name_or_path", default="lllyasviel/sd-controlnet-canny")
    add("--control_preprocessing_type", default="canny", help="canny (needs OpenCV); any other value means none")
    add("--lora_id", help="a LoRA to load: a hub name, a folder or a file")
    add("--lora_scale", type=float, help="its strength (default: 1)")
    add("--unet_adapter_name_or_path", help="a PEFT adapter to merge into the UNet")
    add("--text_encoder_adapter_name_or_path", help="a PEFT adapter to merge into the text encoder")
    add("--use_habana", action="store_true", help="--device hpu")
    add("--gaudi_config_name", help="replaced by --bf16; giving it prints a warning")
    add("--quant_mode", choices=_QUANT_MODES, help="FP8 with a shipped config, unless QUANT_CONFIG names one")
    add("--distributed", action="store_true", help="split the prompts over the launcher's ranks")
    add("--graph_dir", help="load compiled graphs from this folder if it has them, and save new ones to it")
    add("--throughput_warmup_steps", type=natural, default=3, help="denoising steps left out of the throughput")
    add("--profiling_warmup_steps", type=natural, default=0, help="denoising steps before the profiler starts")
    add("--profiling_steps", type=natural, default=0, help="denoising steps to trace, into the image folder")
    add("--output_type", choices=["pil", "np"], default="pil", help="np saves no images")
    add("--image_save_dir", default="./stable-diffusion-generated-images")
    add("--pipeline_save_dir", help="also save the pipeline, with its adapters merged")
    flags.add_device_flags(parser)
    flags.add_always_on(
        parser, {"--optimize": "the pipeline is optimized", "--use_cpu_rng": "noise is drawn on the CPU"}
    )
    flags.add_refused(
        parser,
        {
            "--ldm3d": "LDM3D is not a supported family",
            "--prompts_3": "Stable Diffusion 3 is not a supported family",
            "--negative_prompts_3": "Stable Diffusion 3 is not a supported family",
            "--use_distributed_cfg": "use --distributed to split prompts, or gaudi_spawn.py --use_deepspeed to shard",
            "--use_compel": "prompt weighting is not built in; pass prompt_embeds to an optimized pipeline",
        },
    )


def run(args: Namespace) -> None:
    if args.quant_mode == "quantize-mixed":
        raise OptimumExtError("--quant_mode quantize-mixed is not supported. Use quantize, with a blocklist.")
    if args.use_habana and args.device not in ("auto", "hpu"):
        raise OptimumExtError(f"--use_habana and --device {args.device} disagree. Give one of them.")
    if (args.mask_image or args.strength is not None) and not args.base_image:
        raise OptimumExtError("--mask_image and --strength need --base_image.")
    if args.strength is not None and not 1 <= args.strength * args.num_inference_steps <= args.num_inference_steps:
        raise OptimumExtError("--strength must be at most 1, and leave at least one of --num_inference_steps.")
    if args.base_image and args.strength is None and args.num_inference_steps == 1:
        raise OptimumExtError("One step from --base_image needs --strength 1.")
    if args.lora_scale is not None and not args.lora_id:
        raise OptimumExtError("--lora_scale needs --lora_id.")
    if bool(args.height) != bool(args.width):
        warn("--height and --width count only together, so the model's own size is used.")
        args.height = args.width = 0
    if args.gaudi_config_name:
        warn("--gaudi_config_name has no effect: there is no autocast to configure. Use --bf16.")
    if args.output_type == "np":
        warn("--output_type np saves no images.")
    args.device = "hpu" if args.use_habana else args.device
    named = os.environ.get("QUANT_CONFIG") or _QUANT_MODES.get(args.quant_mode)
    args.quant_config = None if args.quant_mode == "disable" else named
    with tempfile.TemporaryDirectory(prefix="optimum-ext-recipes-") as empty:
        recipes = Path(empty) if args.graph_dir else None  # so that the saved folder holds this pipeline's alone
        flags.settle_mode(args, fp8=bool(args.quant_config), sharding=not args.distributed, recipes=recipes)
        from ..tasks.diffusion import job

        job.run(flags.to_config(job.TextToImageConfig, args))
