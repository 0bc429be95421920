"""Compile and save a pipeline's graphs in one process, then load them and draw in two.

It takes the flags of text_to_image_generation.py. Give it two prompts or more: each process draws its share.
"""

import argparse
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--graph_dir", default="./saved-graphs")
    parser.add_argument("--master_port", default="29500")
    parser.add_argument("--prompts", nargs="+", default=["A lighthouse at dawn", "A fox in the snow"])
    args, rest = parser.parse_known_args()
    script = str(Path(__file__).with_name("text_to_image_generation.py"))
    draw = [script, "--graph_dir", args.graph_dir, *rest, "--prompts", *args.prompts]
    spawn = ["-m", "optimum_ext", "spawn", "--world_size", "2", "--master_port", args.master_port]
    sys.exit(
        subprocess.call([sys.executable, *draw]) or subprocess.call([sys.executable, *spawn, *draw, "--distributed"])
    )
