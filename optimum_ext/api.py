"""The public calls."""

import dataclasses
from typing import Any, TypeVar

import torch

from . import backends, encoding, patches
from .compat import Module
from .errors import OptimumExtError
from .generation import engine, loop
from .options import MAX_GRAPHS, PatchOptions, RunOptions
from .patches import dense, record
from .reporting import Report, describe

T = TypeVar("T")


def patch(
    target: Any = None, *, use_flash_attention: bool = True, flash_attention_recompute: bool = False,
    flash_attention_fast_softmax: bool = False,
) -> Any:  # fmt: skip
    """Replace attention in a model or pipeline and return it, or with no target in every model built from now on.

    The kernel follows the tensors' device at call time. Calling it again changes the options and nothing else.
    """
    options = PatchOptions(use_flash_attention, flash_attention_recompute, flash_attention_fast_softmax)
    if target is None:
        patches.patch_from_now_on(options)
    else:
        patches.patch(target, options)
    return target


def unpatch(target: Any = None) -> Any:
    """Undo `patch`, and `optimize` apart from device and dtype. With no target, undo the global `patch()`."""
    if target is None:
        patches.stop_patching()
    else:
        patches.unpatch(target)
    return target


def optimize(
    target: T, *, device: Any = "auto", dtype: torch.dtype | None = None, graphs: str = "auto",
    bucket_size: int | None = None, max_graphs: int = MAX_GRAPHS, prefix_cache: bool | int = True,
    **patch_options: bool,
) -> T:  # fmt: skip
    """Prepare a model or pipeline for inference, in place: patch, shard, move, quantize, then graphs."""
    if unknown := patch_options.keys() - {field.name for field in dataclasses.fields(PatchOptions)}:
        raise OptimumExtError(f"optimize has no option {', '.join(sorted(unknown))}.")
    options = RunOptions(graphs, bucket_size, max_graphs, prefix_cache)
    place = backends.choose(device)
    backend = backends.of(place)
    dtype = backend.default_dtype if dtype is None else dtype
    if dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise OptimumExtError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, not {dtype!r}.")
    if backend.graph_mode(graphs) == "off":
        options = dataclasses.replace(options, graphs="off")

    target_model = _unwrapped(target)
    patches.patch(target_model, dataclasses.replace(PatchOptions(), **patch_options))
    for model in patches.components(target_model).values():
        _move(model.eval(), place, dtype)
        if backend.has_own_linear:
            dense.apply(model)
        _install_runtimes(model, options)
    backend.step()
    return target


def report(target: Any) -> Report:
    """The device and mode, what was patched, what was left and why, and the graph cache's counts."""
    return describe(target)


def _unwrapped(target: Any) -> Any:
    """The model inside a PEFT wrapper, which is the one whose `generate` runs."""
    return target.get_base_model() if hasattr(target, "get_base_model") else target


def _move(model: Module, device: torch.device, dtype: torch.dtype) -> None:
    """Cast as `from_pretrained` would: computed buffers, such as rotary frequencies, keep their precision."""
    for module in model.modules():
        stored = [buffer for name, buffer in module._buffers.items() if name not in module._non_persistent_buffers_set]
        for tensor in (*module._parameters.values(), *stored):
            if tensor is not None and tensor.is_floating_point() and tensor.dtype != dtype:
                tensor.data = tensor.data.to(dtype)
    tied = _ties(model)
    model.to(device)
    for (owner, name), (first_owner, first_name) in tied:  # a move to another kind of device can cut them
        setattr(owner, name, getattr(first_owner, first_name))


def _ties(model: Module) -> list[tuple[tuple[Module, str], tuple[Module, str]]]:
    first: dict[int, tuple[Module, str]] = {}
    places = [(id(p), (module, name)) for module in model.modules() for name, p in module.named_parameters(recurse=False)]
    return [(place, first[key]) for key, place in places if first.setdefault(key, place) is not place]


def _install_runtimes(model: Module, options: RunOptions) -> None:
    hosts: list[tuple[Module, Any, Any]]
    if hasattr(model, "lm_head") and hasattr(model, "generate"):
        engine.add_cache_writers(model)
        hosts = [(model, loop.install, engine.Engine)]
    else:
        hosts = [(tower, encoding.install, encoding.Encoder) for tower in encoding.towers(model)]
    for host, install, runtime in hosts:
        install(host)
        state = record.record_of(host)
        state.run_options, state.runtime = options, None
        runtime.of(host)
