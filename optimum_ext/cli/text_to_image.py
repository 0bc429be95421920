"""Generate images with Stable Diffusion, SDXL, SD3, Sana, Flux, Flux 2, Qwen-Image or Z-Image."""

from argparse import ArgumentParser, Namespace

from ..errors import OptimumExtError
from . import flags, image_and_video


def add_arguments(parser: ArgumentParser) -> None:
    image_and_video.add_image_flags(parser)
    add = parser.add_argument
    add("--base_image", action=flags.Once, help="an image to start from or to edit; with --mask_image, to paint into")
    add("--control_image", action=flags.Once, help="turns ControlNet on")
    add("--controlnet_model_name_or_path", default="lllyasviel/sd-controlnet-canny")
    add("--control_preprocessing_type", default="canny", help="canny (needs OpenCV); any other value means none")


def resolve_inputs(args: Namespace) -> None:
    if (args.mask_image or args.strength is not None) and not args.base_image:
        raise OptimumExtError("--mask_image and --strength need --base_image.")
    args.source_images = [args.base_image] if args.base_image else []


def run(args: Namespace) -> None:
    resolve_inputs(args)
    image_and_video.run(args)
