"""Check this machine; under gaudi_spawn.py, sharding too. The same as `optimum-ext doctor`."""

import sys

from optimum_ext.cli import main

if __name__ == "__main__":
    sys.exit(main(["doctor", *sys.argv[1:]]))
