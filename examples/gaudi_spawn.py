"""Run a script on several cards. The same as `optimum-ext spawn`."""

import sys

from optimum_ext.cli import main

if __name__ == "__main__":
    sys.exit(main(["spawn", *sys.argv[1:]]))
