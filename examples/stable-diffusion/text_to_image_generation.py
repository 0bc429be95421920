"""Generate images from prompts. The same as `optimum-ext text-to-image`."""

import sys

from optimum_ext.cli import main

if __name__ == "__main__":
    sys.exit(main(["text-to-image", *sys.argv[1:]]))
