"""Generate videos from first frames. The same as `optimum-ext image-to-video`."""

import sys

from optimum_ext.cli import main

if __name__ == "__main__":
    sys.exit(main(["image-to-video", *sys.argv[1:]]))
