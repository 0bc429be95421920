"""Fine-tune SDXL. The same as `optimum-ext train sdxl`."""

import sys

from optimum_ext.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "sdxl", *sys.argv[1:]]))
