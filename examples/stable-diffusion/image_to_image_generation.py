"""Generate images from an image. The same as `optimum-ext image-to-image`."""

import sys

from optimum_ext.cli import main

if __name__ == "__main__":
    sys.exit(main(["image-to-image", *sys.argv[1:]]))
