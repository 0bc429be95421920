"""Loading checkpoints for the commands, with one clear line when that fails."""

import os
from typing import Any

from . import compat
from .errors import OptimumExtError


def pretrained(loader: Any, name: str, dtype: Any = None, **options: Any) -> Any:
    """`loader.from_pretrained(name)`, for a folder or a hub name."""
    if not os.path.isdir(name) and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise OptimumExtError(f"There is no model folder {name}.")
    options = {key: value for key, value in options.items() if value is not None}
    try:
        return loader.from_pretrained(name, **options, **(compat.dtype_keyword(loader, dtype) if dtype else {}))
    except Exception as error:  # the hub, safetensors and both libraries each have their own kinds
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise OptimumExtError(f"Cannot load the model {name}: {cause[:300]}") from error
