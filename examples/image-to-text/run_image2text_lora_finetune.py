"""Train a LoRA for a vision-language model. The same as `optimum-ext train lora-vlm`."""

import sys

from optimum_ext.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "lora-vlm", *sys.argv[1:]]))
