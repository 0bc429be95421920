"""Serve a model to OpenAI's clients; under gaudi_spawn.py, sharded. The same as `optimum-ext serve`."""

import sys

from optimum_ext.cli import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
