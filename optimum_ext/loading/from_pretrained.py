"""Call the libraries' `from_pretrained`, and report a failure in one clear line."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import diffusers
import torch
import transformers

from .. import compat
from ..errors import OptimumExtError, cause_of

NOT_LOADED = object()  # given for a pipeline's component, it leaves that empty


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn any error in the block into an `OptimumExtError` that names `what` was being loaded."""
    try:
        yield
    except OptimumExtError:
        raise
    except Exception as error:  # the hub, safetensors and each library raise their own exception types
        raise OptimumExtError(f"Cannot load {what}: {cause_of(error)}") from error


def check_folder(name: str, what: str = "model") -> None:
    """Refuse a name that looks like a path, and so cannot be a hub name, if there is no such folder."""
    if not os.path.isdir(name) and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise OptimumExtError(f"There is no {what} folder {name}.")


def pretrained(loader: type[Any], name: str, dtype: torch.dtype | str | None = None, **options: object) -> Any:
    """Return `loader.from_pretrained(name)`, for a folder or a hub name. Options that are None are left out."""
    check_folder(name)
    for library in (transformers, diffusers):
        library.utils.logging.disable_progress_bar()
    options = {key: None if value is NOT_LOADED else value for key, value in options.items() if value is not None}
    with reading(f"the model {name}"):
        dtype_option = compat.transformers.dtype_keyword(loader, dtype) if dtype else {}
        return loader.from_pretrained(name, **options, **dtype_option)
