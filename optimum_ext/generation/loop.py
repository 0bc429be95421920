"""`model.generate`, on the static loop where that covers the call and on the stock loop where not."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import patches
from ..compat import Module
from ..errors import Uncovered
from ..graphs import trees
from ..graphs.runtime import by_name, forward_from_host
from ..options import PatchOptions, check_positive
from ..parallel import group
from ..patches import record
from . import request
from .batch import Batch
from .engine import Engine

_KERNEL_KEYWORDS = tuple(field.name for field in dataclasses.fields(PatchOptions))
_LOOP_KEYWORDS = (
    "ignore_eos",
    "bucket_size",
    "limit_hpu_graphs",
    "clear_hpu_graphs_cache",
    "iteration_times",
    "profiler",
)
# optimum-habana's other keywords. Each names something that `optimize` settles, or that changes no answer.
_SETTLED_KEYWORDS = (
    "lazy_mode",
    "hpu_graphs",
    "static_shapes",
    "bucket_internal",
    "reuse_cache",
    "reduce_recompile",
    "trim_logits",
    "logits_bf16",
    "attn_softmax_bf16",
    "flash_attention_causal_mask",
    "valid_sequence_lengths",
    "use_flex_attention",
    "use_fused_rope",
    "attn_batch_split",
    "decode_attn_batch_split",
)


class Generating(Engine):
    @staticmethod
    def install(model: Module) -> None:
        record.override(model, "generate", generate)
        record.override(model, "forward", forward_from_host)


def take_habana_keywords(model: Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Remove optimum-habana's keywords from `kwargs`, and return those that were set there or in a config."""
    config = kwargs.get("generation_config") or model.generation_config
    names = (*_KERNEL_KEYWORDS, *_LOOP_KEYWORDS, *_SETTLED_KEYWORDS)
    found = {name: kwargs.pop(name, getattr(config, name, None)) for name in names}
    if found["bucket_size"] in (-1, 0):  # its ways to say "not set"
        found["bucket_size"] = None
    if found["bucket_size"] is not None:
        check_positive("bucket_size", found["bucket_size"])
    return {name: value for name, value in found.items() if value is not None}


@contextlib.contextmanager
def kernel_options(model: Module, extras: dict[str, Any]) -> Iterator[None]:
    """Apply the attention keywords of one call, for that call."""
    asked = {name: bool(extras[name]) for name in _KERNEL_KEYWORDS if name in extras}
    earlier = patches.options_of(model) if asked else None
    if earlier is None or (wanted := dataclasses.replace(earlier, **asked)) == earlier:
        yield
        return
    patches.patch(model, wanted)
    try:
        yield
    finally:
        patches.patch(model, earlier)


def generate(model: Module, *args: Any, **kwargs: Any) -> Any:
    kwargs = by_name(model, "generate", args, kwargs)
    if kwargs.get("inputs") is not None:
        kwargs["input_ids"] = kwargs.pop("inputs")
    extras = take_habana_keywords(model, kwargs)
    engine = Generating.of(model)
    with engine.exclusive(), kernel_options(model, extras):
        try:
            call = engine.read(kwargs, extras)
        except Uncovered as reason:
            engine.note_slow_path(f"generate takes the stock loop, because {reason}")
            return _stock_loop(engine, kwargs, extras)
        engine.refresh()
        engine.fast_calls += 1
        try:
            return _static_loop(engine, call, kwargs.get("streamer"), extras).to(kwargs["input_ids"].device)
        finally:
            if extras.get("clear_hpu_graphs_cache"):
                engine.clear()


def _stock_loop(engine: Engine, kwargs: dict[str, Any], extras: dict[str, Any]) -> Any:
    if engine.options.ranks > 1:
        group.share_random_state()
    if extras.get("ignore_eos"):
        kwargs["eos_token_id"] = None
    if isinstance(kwargs.get("pixel_values"), Tensor):
        kwargs["pixel_values"] = kwargs["pixel_values"].to(engine.model.dtype)
    result = record.stock(engine.model, "generate")(**trees.moved(kwargs, engine.device))
    given = kwargs.get("input_ids")
    return result.to(given.device) if isinstance(result, Tensor) and given is not None else result


def _static_loop(engine: Engine, call: request.Call, streamer: Any, extras: dict[str, Any]) -> Tensor:
    requests, times, clock = call.requests, extras.get("iteration_times"), time.perf_counter()
    limit = requests[0].limit
    period = 1 if streamer is not None else engine.backend.steps_per_read if requests[0].stops else limit
    if streamer is not None:
        streamer.put(call.input_ids)
    with contextlib.closing(Batch(engine, len(requests), requests, extras.get("bucket_size"))) as batch:
        for row, one in enumerate(requests):
            batch.admit(row, one, eager=extras.get("limit_hpu_graphs", False))
        for count in range(1, limit + 1):
            batch.choose(call.sampling)
            if count % period == 0 or count == limit or (count == 1 and times is not None):
                batch.read()
            if streamer is not None:
                streamer.put(torch.tensor([r.tokens[-1] if len(r.tokens) == count else call.pad for r in requests]))
            if times is not None:
                times.append(time.perf_counter() - clock)
                clock += times[-1]
            if "profiler" in extras:
                extras["profiler"].step()
            if all(one.finished for one in requests):
                break
            batch.decode()
        for row in range(len(requests)):
            batch.release(row)
    if streamer is not None:
        streamer.end()
    width = max(len(one.tokens) for one in requests)
    answers = torch.tensor([one.tokens + [call.pad] * (width - len(one.tokens)) for one in requests])
    return torch.cat([call.input_ids, answers], 1)
