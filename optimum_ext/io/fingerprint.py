"""What a file or a checkpoint holds, as a digest that does not depend on where it lies."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

_SAMPLES, _SAMPLE_BYTES = 1024, 4096  # of a large file of weights
_CHECKPOINTS_FILES = re.compile(r".*\.(safetensors|bin)|.*config\.json|tokenizer\..*|chat_template\..*")


def of_values(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def of_checkpoint(name: str) -> str:
    """A hub's name stands for itself."""
    if not Path(name).is_dir():
        return name
    paths = sorted(path for path in Path(name).iterdir() if _CHECKPOINTS_FILES.fullmatch(path.name) and path.is_file())
    return of_values({path.name: _sampled(path) for path in paths})


def _sampled(path: Path) -> str:
    size = path.stat().st_size
    hashed = hashlib.sha256(str(size).encode())
    with open(path, "rb") as file:
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            file.seek(start)
            hashed.update(file.read(_SAMPLE_BYTES))
    return hashed.hexdigest()
