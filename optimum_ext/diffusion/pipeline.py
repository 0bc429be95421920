"""Hooks at the two ends of a pipeline call. `__call__` belongs to the class, but these methods bracket it."""

import sys
from typing import Any

from .. import models, patches
from ..graphs.runtime import by_name
from ..patches import provenance, record
from .network import Network, PipelineCall, networks

_CALLBACKS = ("callback", "callback_on_step_end")


def install(pipe: Any) -> None:
    if hasattr(pipe, "check_inputs"):
        record.override(pipe, "check_inputs", _begin)
        record.override(pipe, "maybe_free_model_hooks", _end)
    _keep_timesteps_on_host(pipe)


def _begin(pipe: Any, *args: Any, **kwargs: Any) -> Any:
    _keep_timesteps_on_host(pipe)  # the scheduler may have been swapped
    _tell_networks(pipe, _running_call(pipe))
    return record.stock(pipe, "check_inputs")(*args, **kwargs)


def _running_call(pipe: Any) -> PipelineCall | None:
    """`check_inputs` is not told of the callbacks, so they are read from its caller's frame."""
    frame = sys._getframe(2)
    if frame.f_code.co_name != "__call__" or frame.f_locals.get("self") is not pipe:
        return None
    callbacks = [callback for name in _CALLBACKS if (callback := frame.f_locals.get(name)) is not None]
    is_stock = type(pipe).__module__.startswith("diffusers.") and models.pipeline_family(type(pipe).__name__)
    return PipelineCall(frame, may_change_models=not is_stock or not all(map(provenance.is_ours, callbacks)))


def _end(pipe: Any) -> None:
    _tell_networks(pipe, None)
    record.stock(pipe, "maybe_free_model_hooks")()


def _tell_networks(pipe: Any, call: PipelineCall | None) -> None:
    for model in patches.components(pipe).values():
        for network in networks(model):
            state = record.find(network)
            if state and state.run_options:
                Network.of(network).enter(call)


def _keep_timesteps_on_host(pipe: Any) -> None:
    """Schedulers index tables by the timestep and branch on it. On the device, each of those is a read."""
    scheduler = getattr(pipe, "scheduler", None)
    if scheduler is not None and record.find(scheduler) is None:
        record.override(scheduler, "set_timesteps", _set_timesteps)


def _set_timesteps(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    given = by_name(scheduler, "set_timesteps", args, kwargs)
    return record.stock(scheduler, "set_timesteps")(**{**given, **({"device": "cpu"} if "device" in given else {})})
