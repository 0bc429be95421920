"""Calling a model as stock would."""

import inspect
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .. import backends
from ..compat import accepts
from ..compat.torch import pytree
from ..graphs import trees
from ..locks import releases_locks
from ..patches import record

Keywords = dict[str, Any]  # of a library's method, whose arguments vary by model and release


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def as_keywords(owner: object, method: str, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Keywords:
    """Name a call's positional arguments."""
    names = inspect.signature(getattr(owner, method)).parameters
    return {**dict(zip(names, args, strict=False)), **kwargs}


def moved_keywords(given: Keywords, device: torch.device) -> Keywords:
    """Move a call's tensors. A list with none to move is not copied, since the call may update it in place."""

    def moved(value: object) -> object:
        copy = trees.moved(value, device)
        is_unchanged = all(map(operator.is_, pytree.tree_leaves(copy), pytree.tree_leaves(value)))
        return value if is_unchanged else copy

    return {name: moved(value) for name, value in given.items()}


def takes_timesteps(model: nn.Module) -> bool:
    return accepts(model.forward, "timestep") or accepts(model.forward, "t")


def forward_from_host(model: nn.Module, *args: object, **kwargs: object) -> object:
    """Run stock's `forward` with no graph, on inputs from the host or the device."""
    device = device_of(model)
    if backends.of(device).graphs.is_lazy:
        return _forward_under_lock(model, device, args, kwargs)
    return _forward(model, device, args, kwargs)  # which a user's `torch.compile` can trace


@releases_locks
def _forward_under_lock(model: nn.Module, device: torch.device, args: tuple[object, ...], kwargs: Keywords) -> object:
    with backends.lock(device):
        return _forward(model, device, args, kwargs)


def _forward(model: nn.Module, device: torch.device, args: tuple[object, ...], kwargs: Keywords) -> object:
    return record.stock(model, "forward")(*trees.moved(args, device), **trees.moved(kwargs, device))
