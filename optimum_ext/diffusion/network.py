"""A denoiser, a ControlNet or half of a VAE, called through the graph cache."""

import contextlib
from collections.abc import Iterator
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from .. import models
from ..errors import Uncovered
from ..graphs import snapshot, trees
from ..graphs.runtime import Runtime, by_name
from ..models.base.denoiser import KeysAndValues
from ..options import RunOptions
from ..patches import record


def networks(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if models.is_denoiser(module)]


def install(module: nn.Module, options: RunOptions) -> None:
    record.override(module, "forward", forward)
    Network.attach(module, options)


def forward(network: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return Network.of(network)(by_name(network, "forward", args, kwargs))


class Network(Runtime):
    def __init__(self, model: nn.Module, options: RunOptions) -> None:
        super().__init__(model, options)
        self.in_pipeline = False
        self.known: tuple[Any, ...] | None = None  # the text embeddings, what identified them, and their context
        self.denoiser = models.denoiser_of(model)

    def set_in_pipeline(self, inside: bool) -> None:
        """Results are carried over only between the steps of one pipeline call.

        Between calls a weight can be written through `.data`, as fusing a LoRA does, and that leaves no trace.
        """
        with self.lock:
            self.in_pipeline, self.known = inside, None
            self.graphs.invalidate_inputs()

    def __call__(self, inputs: dict[str, Any]) -> Any:
        if not self.training(*inputs.values()):
            try:
                with self.exclusive():
                    result = self._run(inputs)
                return self.guarded(result)
            except Uncovered as reason:
                self.note_slow_path(f"{reason}, so it runs without graphs")
        return record.stock(self.model, "forward")(**trees.moved(inputs, self.device))

    def _run(self, inputs: dict[str, Any]) -> Any:
        if self.refresh() or not self.in_pipeline:
            self.set_in_pipeline(self.in_pipeline)
        names = self.denoiser.tensor_arguments
        numbers = {name: torch.tensor(float(inputs[name])) for name in names if isinstance(inputs.get(name), Real)}
        result = self.graphs.run(self.denoise, {**inputs, **numbers}, self._context(inputs))
        if self.denoiser.ends_step:
            self.backend.step()
        self.fast_calls += 1
        return result

    def _context(self, inputs: dict[str, Any]) -> KeysAndValues | None:
        """The cross-attention keys and values, computed once for each prompt."""
        text = inputs.get("encoder_hidden_states")
        if (
            not (self.in_pipeline and self.denoiser.cross_attentions() and isinstance(text, Tensor))
            or self.graphs.obstacle
        ):
            return None
        if text.is_inference():  # a callback could write to it unnoticed
            return None
        scale = (inputs.get("cross_attention_kwargs") or inputs.get("attention_kwargs") or {}).get("scale", 1.0)
        identity = (snapshot.mark(text), scale)
        if self.known is None or self.known[1] != identity:
            self.known = (text, identity, self.graphs.run(self.project, text, scale))
        return self.known[2]

    def project(self, text: Tensor, lora_scale: float) -> KeysAndValues:
        with _lora_scaled(self.model, lora_scale):
            return self.denoiser.project(text)

    def denoise(self, inputs: dict[str, Any], context: KeysAndValues | None) -> Any:
        records = [record.record_of(layer) for layer in self.denoiser.cross_attentions()] if context else []
        for state, pair in zip(records, context or [], strict=True):
            state.context = pair
        try:
            return record.stock(self.model, "forward")(**inputs)
        finally:
            for state in records:
                state.context = None


@contextlib.contextmanager
def _lora_scaled(model: nn.Module, scale: float) -> Iterator[None]:
    if scale == 1:
        yield
        return
    from diffusers.utils import scale_lora_layers, unscale_lora_layers

    scale_lora_layers(model, scale)
    try:
        yield
    finally:
        unscale_lora_layers(model, scale)
