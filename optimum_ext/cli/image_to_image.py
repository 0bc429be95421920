"""Redraw an image as a prompt describes it, or edit it by an instruction. The checkpoint tells which."""

from argparse import ArgumentParser, Namespace

from . import flags, image_and_video


def add_arguments(parser: ArgumentParser) -> None:
    image_and_video.add_image_flags(parser)
    parser.add_argument(
        "--src_image_path",
        dest="source_images",
        nargs="+",
        action="extend",
        metavar="IMAGE",
        required=True,
        help="a file or a URL; Flux 2 and Qwen-Image-Edit-2509 make one result from several",
    )
    parser.set_defaults(strength=0.9, scheduler="default")
    flags.add_refused(parser, {"--image_guidance_scale": "InstructPix2Pix is not a supported family"})


def run(args: Namespace) -> None:
    image_and_video.run(args)
