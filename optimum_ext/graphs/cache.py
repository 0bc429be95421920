"""One bounded cache of graphs, for every back end."""

import contextlib
import gc
import hashlib
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import backends
from ..options import PatchOptions
from . import snapshot, trees
from .packaged import PackagedGraph
from .trees import Form


@dataclass(eq=False)
class State:
    """Device tensors that graphs update in place. `spec` is enough to allocate another like it."""

    spec: tuple[Any, ...]
    tensors: Any  # a tensor, or a named tuple of them


@dataclass(frozen=True)
class Key:
    function: str
    arguments: Form  # shapes, dtypes and every Python value
    states: tuple[tuple[Any, ...], ...]
    settings: str  # a digest of the model's


_capturing = threading.RLock()


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Destroying any graph ends a capture that is under way, so neither a thread nor the collector may do it then."""
    with _capturing:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


class Buffers:
    """A graph's own input tensors. An input that has not changed since the last call is not copied again."""

    def __init__(self, examples: list[Tensor], device: torch.device) -> None:
        self.tensors = [torch.empty(example.shape, dtype=example.dtype, device=device) for example in examples]
        self.sources: list[Any] = [None] * len(examples)

    def fill(self, inputs: list[Tensor], epoch: int) -> None:
        for place, (buffer, source) in enumerate(zip(self.tensors, inputs, strict=True)):
            seen, mark = self.sources[place], (epoch, snapshot.mark(source))
            if source.is_inference() or seen is None or seen[0]() is not source or seen[1] != mark:
                buffer.copy_(source)
                self.sources[place] = (weakref.ref(source), mark)


class CapturedGraph:
    def __init__(
        self, cache: "GraphCache", function: Callable[..., Any], form: Form, states: tuple[State, ...]
    ) -> None:
        self.cache, self.function, self.form, self.states = cache, function, form, states
        self.buffers: Buffers | None = None
        self.captured: Any = None

    def __call__(self, inputs: list[Tensor], states: tuple[State, ...], device: torch.device) -> Any:
        cache, count = self.cache, len(inputs)
        inputs = [*inputs, *cache.snapshot.adapters.values()]
        self.buffers = self.buffers or Buffers(inputs, cache.device)
        self.buffers.fill(inputs, cache.epoch)
        if self.captured is None:
            own = self.buffers.tensors
            with snapshot.swapped(cache.model, dict(zip(cache.snapshot.adapters, own[count:], strict=True))):
                arguments = [*(state.tensors for state in states), *trees.join(self.form, own)]
                with _alone():
                    self.captured = cache.backend.capture(lambda: self.function(*arguments), cache.device, cache.shared)
            result, self.captured.first = self.captured.first, None
        else:
            cache.backend.step()
            self.captured.replay()
            result = self.captured.outputs
        outputs: list[Tensor] = []
        form = trees.split(result, outputs)
        return trees.join(form, [output.to(device, copy=True) for output in outputs])

    def release(self) -> None:
        if self.captured is not None:
            with _alone():
                self.captured.release()
        self.captured = self.buffers = None


class CompiledGraph:
    states = ()  # they are passed at each call, so one graph serves any of the same shape

    def __init__(self, cache: "GraphCache", function: Callable[..., Any], form: Form) -> None:
        def call(*arguments: Any) -> Any:
            return function(*arguments)

        # Dynamo keeps its graphs on the code object, and gives up after a few. Each entry gets its own.
        self.entry = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
        self.compiled, self.form, self.device = cache.backend.compile(self.entry), form, cache.device

    def __call__(self, inputs: list[Tensor], states: tuple[State, ...], device: torch.device) -> Any:
        arguments = trees.join(self.form, [tensor.to(self.device).contiguous() for tensor in inputs])
        return trees.moved(self.compiled(*(state.tensors for state in states), *arguments), device)

    def release(self) -> None:
        torch._dynamo.eval_frame.remove_from_cache(self.entry)


class GraphCache:
    def __init__(self, model: nn.Module, device: torch.device, mode: str, limit: int, exportable: bool = True) -> None:
        self.model, self.device, self.mode, self.limit = model, device, mode, limit
        self.backend = backends.of(device)
        self.packaged = mode == "compile" and exportable and self.backend.saves == "packages"
        self.graphs: OrderedDict[tuple[Any, ...], Any] = OrderedDict()
        self.shared: list[Any] = []  # for the back end: what its graphs in this cache have in common
        self.built = self.replays = self.evictions = 0
        self.epoch = 0  # inputs that were copied in an earlier one are copied again
        self.snapshot = snapshot.take(model)
        self.settings = self._digest()

    @property
    def obstacle(self) -> str | None:
        return "autocast is on" if torch.is_autocast_enabled(self.device.type) else self.snapshot.obstacle

    def _digest(self) -> str:
        return hashlib.sha256(repr(self.snapshot.settings).encode()).hexdigest()

    def invalidate_inputs(self) -> None:
        """A write through `.data` leaves no trace, so trust no copy that was made before now."""
        self.epoch += 1

    @contextlib.contextmanager
    def patched_with(self, options: PatchOptions | None) -> Iterator[None]:
        """Other attention options for a while, with graphs of their own. None changes nothing."""
        if options is None:
            yield
            return
        settings, earlier = self.settings, [(state, state.options) for state in self.snapshot.patched]
        try:
            self.settings = f"{settings} {options}"
            for state, _ in earlier:
                state.options = options
            yield
        finally:
            self.settings = settings
            for state, own in earlier:
                state.options = own

    def refresh(self) -> bool:
        """Look at the model again, drop the graphs that hold old weights, and say whether anything changed."""
        if self.snapshot.holds():
            return False
        old, new = self.snapshot, snapshot.take(self.model)
        self.snapshot = new
        if self.mode == "capture" and old.weight_marks != new.weight_marks:
            self.drop(lambda graph: True)
        if old.settings != new.settings:
            self.settings = self._digest()
            return True
        return (old.weight_marks, old.adapter_marks, old.obstacle) != (
            new.weight_marks,
            new.adapter_marks,
            new.obstacle,
        )

    def drop(self, outdated: Callable[[Any], bool]) -> None:
        for key in [key for key, graph in self.graphs.items() if outdated(graph)]:
            self.graphs.pop(key).release()
            self.evictions += 1

    def forget(self, state: State) -> None:
        self.drop(lambda graph: state in graph.states)

    def run(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        states: tuple[State, ...] = (),
        compile: bool = True,
        eager: bool = False,
        to_host: bool = False,
    ) -> Any:
        """Call `function(*state tensors, *arguments)` through a graph. Arguments may be on the host.

        Some functions are worth capturing but not compiling. The results are the caller's own.
        With no graph, a lazy device holds the work until the back end's next `step`.
        """
        device = torch.device("cpu") if to_host else self.device
        if eager or self.mode == "off" or self.obstacle or (not compile and self.mode == "compile"):
            result = function(*(state.tensors for state in states), *trees.moved(arguments, self.device))
            return trees.moved(result, device) if to_host else result

        inputs: list[Tensor] = []
        key = Key(function.__name__, trees.split(arguments, inputs), tuple(s.spec for s in states), self.settings)
        place = (key, *states) if self.mode == "capture" else (key,)
        graph = self.graphs.get(place)
        if graph is not None:
            self.graphs.move_to_end(place)
            self.replays += 1
            return graph(inputs, states, device)
        self._make_room()
        graph = self._new(function, key, states)
        result = graph(inputs, states, device)
        self.add(place, graph)
        self.built += 1
        return result

    def _make_room(self) -> None:
        while len(self.graphs) >= self.limit:
            self.graphs.popitem(last=False)[1].release()
            self.evictions += 1

    def add(self, place: tuple[Any, ...], graph: Any) -> None:
        if place not in self.graphs:
            self._make_room()
            self.graphs[place] = graph

    def _new(self, function: Callable[..., Any], key: Key, states: tuple[State, ...]) -> Any:
        if self.mode == "capture":
            return CapturedGraph(self, function, key.arguments, states)
        return (PackagedGraph if self.packaged else CompiledGraph)(self, function, key.arguments)
