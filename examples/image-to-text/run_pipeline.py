"""Answer a question about images. The same as `optimum-ext image-to-text`."""

import sys

from optimum_ext.cli import main

if __name__ == "__main__":
    sys.exit(main(["image-to-text", *sys.argv[1:]]))
