"""Train a DreamBooth LoRA for SDXL. The same as `optimum-ext train lora-sdxl`."""

import sys

from optimum_ext.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "lora-sdxl", *sys.argv[1:]]))
