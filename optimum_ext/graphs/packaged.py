"""Graphs compiled by AOTInductor into files. Weights are inputs like any other, so a file holds none."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import snapshot, trees
from .trees import Form


class PackagedGraph:
    states = ()  # they are passed at each call, so one graph serves any of the same shape

    def __init__(self, cache: Any, function: Callable[..., Any] | None, form: Form, result: Form | None = None) -> None:
        """Either `function` is given, or the caller writes a package to `path` and gives the form of its `result`."""
        self.cache, self.function, self.form, self.result = cache, function, form, result
        self.folder = tempfile.TemporaryDirectory(prefix="optimum-ext-graph-")
        self.path = Path(self.folder.name, "graph.pt2")
        self.runner: Any = None

    def __call__(self, inputs: list[Tensor], states: tuple[Any, ...], device: torch.device) -> Any:
        cache = self.cache
        weights = {**cache.snapshot.weights, **cache.snapshot.adapters}
        tensors = list(weights.values())
        state_form = trees.split([state.tensors for state in states], tensors)
        tensors += [tensor.to(cache.device).contiguous() for tensor in inputs]
        if self.result is None:
            self._compile(list(weights), ("tuple", (state_form, self.form)), tensors)
        if self.runner is None:
            card = {} if cache.device.index is None else {"device_index": cache.device.index}
            self.runner = torch._inductor.aoti_load_package(str(self.path), **card)
        assert self.result is not None
        return trees.join(self.result, [output.to(device) for output in self.runner(*tensors)])

    def _compile(self, names: list[str], form: Form, tensors: list[Tensor]) -> None:
        assert self.function is not None
        model, function, results = self.cache.model, self.function, []

        class Flat(torch.nn.Module):
            def forward(self, *flat: Tensor) -> tuple[Tensor, ...]:
                states, arguments = trees.join(form, list(flat[len(names) :]))
                outputs: list[Tensor] = []
                with snapshot.swapped(model, dict(zip(names, flat, strict=False))):
                    results.append(trees.split(function(*states, *arguments), outputs))
                return (*outputs, flat[-1].new_zeros(()))  # a package must return something

        program = torch.export.export(Flat(), tuple(tensor.detach() for tensor in tensors), strict=False)
        torch._inductor.aoti_compile_and_package(program, package_path=str(self.path))
        self.result = results[-1]

    def release(self) -> None:
        self.runner = None
        self.folder.cleanup()
