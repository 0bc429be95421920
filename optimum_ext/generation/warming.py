"""Building the engine's graphs before any request needs them. All inputs are padding, so nothing else changes."""

from collections.abc import Callable
from typing import Any

from ..graphs import trees
from ..graphs.cache import Key
from . import runner, sampler
from .engine import Engine


def build(engine: Engine, key: Key) -> None:
    """Build the graph that a saved key names."""
    owners = (engine.runner, engine.features, sampler)
    function: Callable[..., Any] = runner.copy_block
    if key.function != "copy_block":
        function = next(getattr(owner, key.function) for owner in owners if hasattr(owner, key.function))
    states = {state.spec: state for state in (engine.runner.pool, engine.sampler.state)}
    if engine.features:
        states[engine.features.state.spec] = engine.features.state
    engine.graphs.run(function, *trees.zeros(key.arguments), states=tuple(states[spec] for spec in key.states))


def prefill_shapes(engine: Engine, start: int, stop: int) -> list[tuple[int, int]]:
    """The (chunk, context) lengths that compute a prompt from `start` to `stop`."""
    shapes, found = engine.shapes, []
    while start < stop:
        taken = shapes.take(stop - start)
        found.append((shapes.chunk(taken), shapes.context(start + taken) if start else 0))
        start += taken
    return found


def build_prefill(engine: Engine, length: int, context: int) -> None:
    engine.runner.prefill_in_shape(None, engine.sampler.state, length, context, False, engine.shapes)


def build_decode(engine: Engine, rows: int, context: int) -> None:
    engine.runner.decode_in_shape([], engine.sampler.state, rows, context, engine.shapes)


def build_for_version_1(engine: Engine, key: Key) -> None:
    """Build what now does the work of a graph from version 1, which had a cache for each batch size and length."""
    arguments, shapes = trees.zeros(key.arguments), engine.shapes
    if key.function == "encode" and engine.features:
        for tile in engine.features.vision.blank_tiles():
            engine.features.warm_up(tile, len(arguments[0]["pixels"]))
    elif key.function == "prefill":
        length, context = len(arguments[0]["ids"]), arguments[1]
        engine.sampler.start(None)
        for shape in prefill_shapes(engine, max(context - length, 1) if context else 0, context or length):
            build_prefill(engine, *shape)
    elif key.function == "decode":
        rows = key.states[0][1]
        engine.reserve(rows=rows)
        build_decode(engine, shapes.rows(rows), shapes.context(arguments[0]))
        engine.sampler.warm_up(shapes.rows(rows), do_sample=False)
