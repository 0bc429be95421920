"""A VAE's `encode` and `decode`, within the device's memory. Stock's own loops run, over chunks of frames and tiles.

The halves hand their pieces over on the host, so that is where stock joins, blends and clamps them. A device then
holds one chunk at a time, and meets no shape that follows a video's length.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .. import backends, compat, models
from ..compat import diffusers_pipeline
from ..errors import is_out_of_memory
from ..graphs import trees
from ..locks import releases_locks
from ..models.video_vae import CausalHalf
from ..options import RunOptions
from ..patches import origin, provenance, record
from ..runtime.stock_calls import as_keywords, device_of, forward_from_host, moved_keywords
from . import network
from .frame_cache import FrameCacheRuntime
from .network import NetworkRuntime

if TYPE_CHECKING:
    from diffusers import ModelMixin

# After its decoder each of these only rearranges pixels, and after its encoder it runs no layer but `quant_conv`.
_CLASSES = ("AutoencoderKL", "AutoencoderKLFlux2", "AutoencoderDC", "AutoencoderKLWan", "AutoencoderKLQwenImage")


@dataclass(frozen=True)
class _Attempt:
    """One way to make a call. Each later one needs less memory."""

    warning: str | None = None
    uses_graphs: bool = True
    settings: tuple[str, ...] = ()  # the VAE's switches that it turns on


_AS_ASKED = _Attempt()
_WITHOUT_GRAPHS = _Attempt(
    "the device ran out of memory, so it runs without graphs, on one image or video at a time",
    uses_graphs=False,
    settings=("use_slicing",),
)
_IN_TILES = _Attempt(
    "the device ran out of memory, so it runs in tiles, which changes its values a little. "
    "Call vae.enable_tiling() to tile from the start, in graphs",
    uses_graphs=False,
    settings=("use_slicing", "use_tiling"),
)


@dataclass(frozen=True)
class _Call:
    """What a half knows of the `encode` or `decode` around it."""

    half: nn.Module
    uses_graphs: bool
    is_one_frame: bool  # of a causal VAE, whose cache nothing would then read
    answers_on_host: bool


_CALL: ContextVar[_Call | None] = ContextVar("autoencoder_call", default=None)


def is_supported(model: nn.Module) -> bool:
    return origin(model) in _CLASSES and all(map(models.is_denoiser, _halves(model)))


def install(vae: "ModelMixin", options: RunOptions) -> None:
    for half in _halves(vae):
        is_causal = isinstance(models.denoiser_of(half), CausalHalf)
        record.override(half, "forward", _forward)
        (FrameCacheRuntime if is_causal else NetworkRuntime).attach(half, options)
    if FrameCacheRuntime.is_attached(vae.encoder):
        record.override(vae.quant_conv, "forward", forward_from_host)
    record.override(vae, "encode", _encode)
    record.override(vae, "decode", _decode)


def _halves(vae: Any) -> list[nn.Module]:
    return [half for half in (vae.encoder, vae.decoder) if half is not None]


def _encode(vae: "ModelMixin", *args: object, **kwargs: object) -> object:
    encode = functools.partial(record.stock(vae, "encode"), *args, **kwargs)
    if not _is_stock(vae):
        return encode()
    return _within_memory(vae, vae.encoder, encode, _is_video(*args, *kwargs.values()), tiles_on_host=False)


def _decode(vae: "ModelMixin", *args: object, **kwargs: object) -> object:
    decode = functools.partial(record.stock(vae, "decode"), *args, **kwargs)
    if not _is_stock(vae):
        return decode()
    device, is_video = device_of(vae), _is_video(*args, *kwargs.values())
    # Stock blends tiles a row of pixels at a time, and such a device would compile each of those writes.
    tiles_on_host = backends.of(device).graphs.compiles_each_shape
    result = _within_memory(vae, vae.decoder, decode, is_video, tiles_on_host)
    if is_video and _takes_frames_on_host(sys._getframe(1), vae):
        return result
    return _upload(result, device)


def _is_stock(vae: "ModelMixin") -> bool:
    """Whether only diffusers' own code meets what the halves return."""
    return not (
        provenance.foreign_code(vae)
        or models.unrecognised_reason(vae)
        or any(map(provenance.foreign_code, vae.children()))
    )


def _is_video(*arguments: object) -> bool:
    return any(isinstance(value, Tensor) and value.ndim == 5 and value.shape[2] > 1 for value in arguments)


def _takes_frames_on_host(caller: FrameType, vae: "ModelMixin") -> bool:
    """Whether a pipeline is decoding its result, only to make arrays or images of it."""
    call = NetworkRuntime.of(vae.decoder).call
    return bool(call and call.frame is caller and diffusers_pipeline.returns_on_host(caller))


@releases_locks
def _upload(result: object, device: torch.device) -> object:
    with backends.lock(device):
        return trees.moved(result, device)


@releases_locks
def _within_memory(
    vae: "ModelMixin", half: nn.Module, method: Callable[[], object], is_video: bool, tiles_on_host: bool
) -> object:
    """Call stock's method. If the device runs out of memory, try again in a way that needs less."""
    attempts = [_AS_ASKED, _WITHOUT_GRAPHS]
    if not vae.use_tiling and compat.diffusers.can_tile(vae):
        attempts.append(_IN_TILES)
    is_one_frame = FrameCacheRuntime.is_attached(half) and not is_video

    def run(attempt: _Attempt) -> object:
        runtime = NetworkRuntime.of(half)
        if not attempt.uses_graphs:
            _free_memory(vae)
        reserved = runtime.reserved() if isinstance(runtime, FrameCacheRuntime) else runtime.lock
        with reserved, _switched_on(vae, attempt.settings):
            answers_on_host = is_video or (tiles_on_host and vae.use_tiling)
            with _inside(_Call(half, attempt.uses_graphs, is_one_frame, answers_on_host)):
                result = method()
        if attempt.warning:
            runtime.note_slow_path(attempt.warning)
        return result

    return _first_that_fits([functools.partial(run, attempt) for attempt in attempts])


def _first_that_fits(ways: list[Callable[[], object]]) -> object:
    for way in ways[:-1]:
        try:
            return way()
        except (RuntimeError, MemoryError) as error:  # as this block ends, so do the frames that hold the memory
            if not is_out_of_memory(error):
                raise
    return ways[-1]()


def _free_memory(vae: "ModelMixin") -> None:
    for half in _halves(vae):
        runtime = NetworkRuntime.of(half)
        with runtime.lock:
            if runtime.graphs.captures:  # a graph that is only compiled holds no memory
                runtime.close()
    if hasattr(vae, "clear_cache"):
        vae.clear_cache()
    backends.of(device_of(vae)).device.free_memory()


@contextlib.contextmanager
def _switched_on(vae: "ModelMixin", settings: tuple[str, ...]) -> Iterator[None]:
    earlier = {name: getattr(vae, name) for name in settings}
    try:
        vars(vae).update(dict.fromkeys(settings, True))
        yield
    finally:
        vars(vae).update(earlier)


@contextlib.contextmanager
def _inside(call: _Call) -> Iterator[None]:
    token = _CALL.set(call)
    try:
        yield
    finally:
        _CALL.reset(token)


def _forward(half: nn.Module, *args: object, **kwargs: object) -> object:
    """Run a half on one tile or one chunk of frames."""
    call = _CALL.get()
    if call is None or call.half is not half:
        return network.forward(half, *args, **kwargs)
    given = as_keywords(half, "forward", args, kwargs)
    if call.is_one_frame:
        given["feat_cache"] = None
    if call.uses_graphs:
        result = network.forward(half, **given)
    else:
        device = device_of(half)
        result = record.stock(half, "forward")(**moved_keywords(given, device))
        backends.of(device).graphs.mark_step()
    return trees.map_tensors(Tensor.cpu, result) if call.answers_on_host else result
