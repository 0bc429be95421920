"""Hooks at the two ends of a pipeline call. `__call__` belongs to the class, but these methods bracket it."""

from typing import Any

from .. import patches
from ..graphs.runtime import by_name
from ..patches import record
from .network import Network, networks


def install(pipe: Any) -> None:
    if hasattr(pipe, "check_inputs"):
        record.override(pipe, "check_inputs", _begin)
        record.override(pipe, "maybe_free_model_hooks", _end)
    _keep_timesteps_on_host(pipe)


def _begin(pipe: Any, *args: Any, **kwargs: Any) -> Any:
    _keep_timesteps_on_host(pipe)  # the scheduler may have been swapped
    _tell_networks(pipe, inside=True)
    return record.stock(pipe, "check_inputs")(*args, **kwargs)


def _end(pipe: Any) -> None:
    _tell_networks(pipe, inside=False)
    record.stock(pipe, "maybe_free_model_hooks")()


def _tell_networks(pipe: Any, inside: bool) -> None:
    for model in patches.components(pipe).values():
        for network in networks(model):
            state = record.find(network)
            if state and state.run_options:
                Network.of(network).set_in_pipeline(inside)


def _keep_timesteps_on_host(pipe: Any) -> None:
    """Schedulers index tables by the timestep and branch on it. On the device, each of those is a read."""
    scheduler = getattr(pipe, "scheduler", None)
    if scheduler is not None and record.find(scheduler) is None:
        record.override(scheduler, "set_timesteps", _set_timesteps)


def _set_timesteps(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    given = by_name(scheduler, "set_timesteps", args, kwargs)
    return record.stock(scheduler, "set_timesteps")(**{**given, **({"device": "cpu"} if "device" in given else {})})
