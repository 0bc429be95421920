"""What a pipeline's `__call__` knows and tells nobody. It is read from the local variables of that method's frame."""

import traceback
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

CALLBACK_LOCALS = ("callback", "callback_on_step_end")
TRUE_GUIDANCE_LOCAL = "do_true_cfg"  # in pipelines that call the denoiser again for the negative prompt


def is_method_of(frame: FrameType, pipe: "DiffusionPipeline") -> bool:
    return frame.f_locals.get("self") is pipe


def is_call_of(frame: FrameType, pipe: "DiffusionPipeline") -> bool:
    return frame.f_code.co_name == "__call__" and is_method_of(frame, pipe)


def is_on_this_stack(call: FrameType) -> bool:
    return any(frame is call for frame, _ in traceback.walk_stack(None))


def running_pipeline() -> "DiffusionPipeline | None":
    """Return the innermost pipeline with a method on the current stack."""
    from diffusers import DiffusionPipeline

    methods = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_varnames[:1] == ("self",))
    owners = (frame.f_locals.get("self") for frame in methods)
    return next((owner for owner in owners if isinstance(owner, DiffusionPipeline)), None)


def callbacks(call: FrameType) -> list[Callable[..., object]]:
    return [callback for name in CALLBACK_LOCALS if (callback := call.f_locals.get(name)) is not None]


def is_guided(call: FrameType) -> bool:
    """Whether the current step has a pass for the negative prompt."""
    variables = call.f_locals
    if TRUE_GUIDANCE_LOCAL in variables:
        return bool(variables[TRUE_GUIDANCE_LOCAL])
    return bool(getattr(variables["self"], "do_classifier_free_guidance", False))


def returns_on_host(call: FrameType) -> bool:
    """Whether the call's result is to be arrays or images, and not a tensor."""
    return call.f_locals.get("output_type") in ("np", "pil")


def execution_device(pipe: "DiffusionPipeline") -> torch.device:
    return pipe._execution_device
