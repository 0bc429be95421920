"""A rank that writes down what it was given, and then does as it is told."""

import json
import os
import sys
import time
from pathlib import Path

rank = os.environ.get("RANK", "0")
folder = Path(os.environ["OUT"])
seen = {"arguments": sys.argv[1:], "environment": dict(os.environ), "process": os.getpid()}
(folder / f"{rank}.part").write_text(json.dumps(seen))
(folder / f"{rank}.part").rename(folder / f"{rank}.json")
if "meet" in sys.argv:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier()
    dist.destroy_process_group()
if "fail" in sys.argv and rank == "1":
    while not (folder / "0.json").exists():
        time.sleep(0.05)
    sys.exit(7)
if "fail" in sys.argv or "sleep" in sys.argv:
    time.sleep(600)
