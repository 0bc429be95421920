"""Train a DreamBooth LoRA for Sana. The same as `optimum-ext train lora-sana`."""

import sys

from optimum_ext.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "lora-sana", *sys.argv[1:]]))
