"""Generate videos from prompts. The same as `optimum-ext text-to-video`."""

import sys

from optimum_ext.cli import main

if __name__ == "__main__":
    sys.exit(main(["text-to-video", *sys.argv[1:]]))
