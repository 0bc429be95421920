"""A denoiser, a ControlNet or half of a VAE, called through the graph cache."""

import contextlib
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from types import FrameType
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


@dataclass(frozen=True)
class PipelineCall:
    frame: FrameType  # of the pipeline's `__call__`
    may_change_models: bool  # between two steps, as a user's callback can

    @property
    def is_caller(self) -> bool:
        """False once it has been interrupted, and on other threads."""
        return any(frame is self.frame for frame, _ in traceback.walk_stack(None))


class Network(Runtime):
    def __init__(self, model: nn.Module, options: RunOptions) -> None:
        super().__init__(model, options)
        self.call: PipelineCall | None = None
        self.has_looked = False  # at the model, in that call
        self.known: tuple[Any, ...] | None = None  # the text embeddings, what identified them, and their context
        self.denoiser = models.denoiser_of(model)
        self.graphs.compile_by_layer(self.denoiser.layers)
        lent = set(self.denoiser.cross_attentions())
        for layer in self.graphs.layers:
            record.record_of(layer).context_owners = [record.record_of(one) for one in layer.modules() if one in lent]

    def enter(self, call: PipelineCall | None) -> None:
        """Results are carried over only between the steps of one pipeline call.

        Between calls a weight can be written through `.data`, as fusing a LoRA does, and that leaves no trace.
        """
        with self.lock:
            self.call, self.has_looked, self.known = call, False, None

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
        in_pipeline = self.call is not None and self.call.is_caller
        is_first = not (in_pipeline and self.has_looked)
        if is_first or (self.call and self.call.may_change_models):
            if self.refresh() or is_first:
                self.known = None
                self.graphs.invalidate_inputs()
            self.has_looked = in_pipeline
        scale = _lora_scale(inputs)
        names = self.denoiser.tensor_arguments
        numbers = {name: torch.tensor(float(inputs[name])) for name in names if isinstance(inputs.get(name), Real)}
        context = self._context(inputs.get("encoder_hidden_states"), scale) if in_pipeline else None
        # diffusers writes the scale into the layers, where a compiled layer's key would not see it.
        with self.graphs.varied(scale) if self.graphs.layers and scale != 1 else contextlib.nullcontext():
            result = self.graphs.run(self.denoise, {**inputs, **numbers}, context)
        if self.denoiser.ends_step:
            self.backend.step()
        self.fast_calls += 1
        return result

    def _context(self, text: Any, scale: float) -> KeysAndValues | None:
        """The cross-attention keys and values, computed once for each prompt."""
        if not (self.denoiser.cross_attentions() and isinstance(text, Tensor)) or self.graphs.obstacle:
            return None
        if text.is_inference():  # a callback could write to it unnoticed
            return None
        identity = (snapshot.mark(text, self.backend.address), scale)
        if self.known is None or self.known[1] != identity:
            self.known = (text, identity, self.graphs.run(self.project, text, scale))
        return self.known[2]

    def project(self, text: Tensor, lora_scale: float) -> KeysAndValues:
        with _lora_scaled(self.model, lora_scale):
            return self.denoiser.project(text)

    def denoise(self, inputs: dict[str, Any], context: KeysAndValues | None) -> Any:
        records = [record.record_of(layer) for layer in self.denoiser.cross_attentions()] if context else []
        with record.lending(records, context or []):
            return record.stock(self.model, "forward")(**inputs)


def _lora_scale(inputs: dict[str, Any]) -> float:
    options: dict[str, Any] = next(
        (inputs[name] for name in inputs if name.endswith("attention_kwargs") and inputs[name]), {}
    )
    return options.get("scale", 1.0)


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
