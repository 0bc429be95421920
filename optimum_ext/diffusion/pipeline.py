"""Hooks at the two ends of a pipeline call. `__call__` belongs to the class, but these methods bracket it."""

import functools
import sys
from types import FrameType
from typing import TYPE_CHECKING

import torch

from .. import backends, patches
from ..compat import diffusers_pipeline
from ..graphs import trees
from ..locks import releases_locks
from ..models.base.denoiser import ENCODING_PROMPT
from ..patches import provenance, record
from ..runtime.stock_calls import as_keywords
from . import schedulers
from .network import NetworkRuntime, networks
from .pipeline_call import PipelineCall
from .supported import family_of

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline


def install(pipe: "DiffusionPipeline") -> None:
    """Hook a pipeline of a supported family."""
    first = "check_inputs" if hasattr(pipe, "check_inputs") else "prepare_latents"
    record.override(pipe, first, functools.partial(_begin_call, first))
    record.override(pipe, "encode_prompt", _encode_prompt)
    record.override(pipe, "maybe_free_model_hooks", _end_call)
    schedulers.keep_on_host(pipe.scheduler)


def _begin_call(method: str, pipe: "DiffusionPipeline", *args: object, **kwargs: object) -> object:
    schedulers.keep_on_host(pipe.scheduler)  # it may have been swapped
    _tell_networks(pipe, _pipeline_call(pipe, caller=sys._getframe(1)))
    return record.stock(pipe, method)(*args, **kwargs)


def _pipeline_call(pipe: "DiffusionPipeline", caller: FrameType) -> PipelineCall | None:
    if not diffusers_pipeline.is_call_of(caller, pipe):
        return None
    has_callback = not all(map(provenance.is_ours, diffusers_pipeline.callbacks(caller)))
    return PipelineCall(caller, has_callback=has_callback)


def _end_call(pipe: "DiffusionPipeline") -> None:
    _tell_networks(pipe, None)
    record.stock(pipe, "maybe_free_model_hooks")()


def _tell_networks(pipe: "DiffusionPipeline", call: PipelineCall | None) -> None:
    for model in patches.components(pipe).values():
        for network in filter(NetworkRuntime.is_attached, networks(model)):
            NetworkRuntime.of(network).enter(call)


def _encode_prompt(pipe: "DiffusionPipeline", *args: object, **kwargs: object) -> object:
    """Tell the text encoder who calls it.

    A pipeline that cuts prompts to their length does that on the host, so that no op on the device meets the length.
    """
    given = as_keywords(pipe, "encode_prompt", args, kwargs)
    family = family_of(pipe)
    if not family or pipe.text_encoder is None or not NetworkRuntime.is_attached(pipe.text_encoder):
        return record.stock(pipe, "encode_prompt")(**given)
    schedulers.keep_on_host(pipe.scheduler)  # Z-Image sets its timesteps before it prepares its latents
    on_host = {"device": torch.device("cpu")} if family.cuts_prompts else {}
    token = ENCODING_PROMPT.set(True)
    try:
        outputs = record.stock(pipe, "encode_prompt")(**{**given, **on_host})
    finally:
        ENCODING_PROMPT.reset(token)
    if not on_host:
        return outputs
    device = torch.device(given.get("device") or diffusers_pipeline.execution_device(pipe))
    # The pipeline's own call leaves a mask on the host: diffusers 0.35 sums it.
    return _upload(outputs, device, floats_only=diffusers_pipeline.is_method_of(sys._getframe(1), pipe))


@releases_locks
def _upload(outputs: object, device: torch.device, floats_only: bool) -> object:
    with backends.lock(device):
        if not floats_only:
            return trees.moved(outputs, device)
        return trees.map_tensors(lambda output: output.to(device) if output.is_floating_point() else output, outputs)
