"""A denoiser, a ControlNet or half of a VAE, called through the graph cache."""

import contextlib
from collections.abc import Iterator
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .. import patches
from ..compat import Module
from ..errors import Uncovered
from ..graphs import snapshot, trees
from ..graphs.runtime import Runtime, by_name
from ..models import unet
from ..options import RunOptions
from ..patches import record

_DENOISERS = ("UNet2DConditionModel", "SanaTransformer2DModel", "FluxTransformer2DModel")
_NETWORKS = (*_DENOISERS, "ControlNetModel", "Encoder", "Decoder")
_NUMBERS = ("timestep", "conditioning_scale")  # passed as tensors, so that a new value needs no new graph
_CROSS_ATTENTION = ("BasicTransformerBlock", "SanaTransformerBlock")
Context = list[tuple[Tensor, Tensor]]


def networks(model: Module) -> list[Module]:
    return [module for module in model.modules() if patches.origin(module) in _NETWORKS]


def forward(network: Module, *args: Any, **kwargs: Any) -> Any:
    return Network.of(network)(by_name(network, "forward", args, kwargs))


class Network(Runtime):
    def __init__(self, model: Module, options: RunOptions) -> None:
        super().__init__(model, options)
        self.in_pipeline = False
        self.known: tuple[Any, ...] | None = None  # the text embeddings, what identified them, and their context
        self.blocks = [
            block
            for block in model.modules()
            if patches.origin(block) in _CROSS_ATTENTION and block.attn2 is not None and block.attn2.is_cross_attention
        ]

    @staticmethod
    def install(network: Module) -> None:
        record.override(network, "forward", forward)

    def set_in_pipeline(self, inside: bool) -> None:
        """Results are carried over only between the steps of one pipeline call.

        Between calls a weight can be written through `.data`, as fusing a LoRA does, and that leaves no trace.
        """
        with self.lock:
            self.in_pipeline, self.known = inside, None
            self.graphs.epoch += 1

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
        numbers = {name: torch.tensor(float(inputs[name])) for name in _NUMBERS if isinstance(inputs.get(name), Real)}
        result = self.graphs.run(self.denoise, {**inputs, **numbers}, self._context(inputs))
        if patches.origin(self.model) != "ControlNetModel":  # whose step ends with the UNet's
            self.backend.step()
        self.fast_calls += 1
        return result

    def _context(self, inputs: dict[str, Any]) -> Context | None:
        """The cross-attention keys and values, computed once for each prompt."""
        text = inputs.get("encoder_hidden_states")
        if not (self.in_pipeline and self._reusing() and isinstance(text, Tensor)) or self.graphs.obstacle:
            return None
        if text.is_inference():  # a callback could write to it unnoticed
            return None
        scale = (inputs.get("cross_attention_kwargs") or inputs.get("attention_kwargs") or {}).get("scale", 1.0)
        identity = (snapshot.mark(text), scale)
        if self.known is None or self.known[1] != identity:
            self.known = (text, identity, self.graphs.run(self.project, text, scale))
        return self.known[2]

    def _reusing(self) -> list[Module]:
        """The layers whose keys and values depend on the text alone."""
        model = self.model
        projection = getattr(getattr(model, "config", None), "encoder_hid_dim_type", None)
        if projection not in (None, "ip_image_proj") or getattr(model, "text_encoder_hid_proj", None):
            return []
        return [block.attn2 for block in self.blocks if not unet.obstacle(block.attn2)]

    def project(self, text: Tensor, lora_scale: float) -> Context:
        with _lora_scaled(self.model, lora_scale):
            if hasattr(self.model, "caption_projection"):
                text = self.model.caption_norm(self.model.caption_projection(text))
            return [unet.keys_and_values(layer, text, cross=True) for layer in self._reusing()]

    def denoise(self, inputs: dict[str, Any], context: Context | None) -> Any:
        records = [layer._optimum_ext for layer in self._reusing()] if context else []
        for state, pair in zip(records, context or [], strict=True):
            state.context = pair
        try:
            return record.stock(self.model, "forward")(**inputs)
        finally:
            for state in records:
                state.context = None


@contextlib.contextmanager
def _lora_scaled(model: Module, scale: float) -> Iterator[None]:
    if scale == 1:
        yield
        return
    from diffusers.utils import scale_lora_layers, unscale_lora_layers

    scale_lora_layers(model, scale)
    try:
        yield
    finally:
        unscale_lora_layers(model, scale)
