"""Schedulers keep their numbers on the host, where reading them or branching on them stalls nothing."""

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .. import backends, patches
from ..compat import diffusers_pipeline
from ..locks import releases_locks
from ..patches import record
from ..runtime.base import IS_OPTIMIZED
from ..runtime.stock_calls import as_keywords, takes_timesteps
from .supported import family_of

if TYPE_CHECKING:
    from diffusers import SchedulerMixin

_UNIPC_UPDATES = ("multistep_uni_p_bh_update", "multistep_uni_c_bh_update")


def keep_on_host(scheduler: "SchedulerMixin") -> None:
    if record.replaced(scheduler):
        return
    record.override(scheduler, "set_timesteps", _set_timesteps)
    if type(scheduler).__name__ == "UniPCMultistepScheduler" and type(scheduler).__module__.startswith("diffusers."):
        for name in _UNIPC_UPDATES:
            record.override(scheduler, name, functools.partial(_weighted_sum, name))


def _set_timesteps(scheduler: "SchedulerMixin", *args: object, **kwargs: object) -> object:
    given = as_keywords(scheduler, "set_timesteps", args, kwargs)
    if "device" in given and _caller_takes_host_timesteps():
        given["device"] = "cpu"
    return record.stock(scheduler, "set_timesteps")(**given)


def _caller_takes_host_timesteps() -> bool:
    """Pipelines share schedulers, so the caller may be an unsupported one, or have a network that is not optimized."""
    pipe = diffusers_pipeline.running_pipeline()
    if pipe is None:
        return True
    networks = filter(takes_timesteps, patches.components(pipe).values())
    return family_of(pipe) is not None and all(map(IS_OPTIMIZED.get, networks))


@releases_locks
def _weighted_sum(name: str, scheduler: "SchedulerMixin", *args: object, **kwargs: object) -> Tensor:
    """Run one of UniPC's updates with its small linear system solved on the host.

    The update is a weighted sum of samples. Given unit vectors in their place, stock's own code yields the weights.
    """
    update, history = record.stock(scheduler, name), scheduler.model_outputs
    samples = {key: value for key, value in kwargs.items() if isinstance(value, Tensor)}
    if args or scheduler.solver_p or history[-1].is_cpu:
        return update(*args, **kwargs)
    tensors = [*samples.values(), *history]
    units = list(torch.eye(len(tensors), dtype=torch.float64)[:, None])
    try:
        scheduler.model_outputs = units[len(samples) :]
        weights = update(**{**kwargs, **dict(zip(samples, units, strict=False))})[0].float()
    finally:
        scheduler.model_outputs = history
    sample = samples["sample" if "sample" in samples else "last_sample"]
    with backends.lock(sample.device):
        terms = [weight * tensor.float() for weight, tensor in zip(weights, tensors, strict=True) if tensor is not None]
        return functools.reduce(torch.add, terms).to(sample.dtype)
