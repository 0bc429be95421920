"""Rank labels for images, or embed them. The same as `optimum-ext clip`."""

import sys

from optimum_ext.cli import main

if __name__ == "__main__":
    sys.exit(main(["clip", *sys.argv[1:]]))
