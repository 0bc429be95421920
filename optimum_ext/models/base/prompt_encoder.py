"""Language models as the text encoders of pipelines, which read only their hidden states. No logits are computed."""

from collections.abc import Callable, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from ... import compat
from ...errors import Fallback
from ...patches import is_patched
from .denoiser import ENCODING_PROMPT, Denoiser, Plan


def padded_length(length: int, choices: tuple[int, ...] = ()) -> int:
    """Round a prompt's length up to one of `choices`, or past them to a multiple of 256."""
    return next((choice for choice in choices if choice >= length), -(-length // 256) * 256)


def with_length(rows: Tensor, length: int) -> Tensor:
    """Cut or pad the last axis."""
    return F.pad(rows, (0, length - rows.shape[-1]))


class PromptEncoder(Denoiser):
    input_names = {"input_ids", "attention_mask", "output_hidden_states", "use_cache"}
    plan_reads_prompt = True

    @property
    def text(self) -> Any:
        """The decoder, without its head."""
        return self.module.model

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.text.layers)

    def takes(self, inputs: Mapping[str, object]) -> bool:
        return ENCODING_PROMPT.get() and inputs.keys() <= self.input_names

    def plan_sources(self, inputs: Mapping[str, Tensor]) -> tuple[object, ...]:
        return tuple(inputs.values())

    def check_plainly_causal(self) -> None:
        config = self.text.config
        has_window = getattr(self.text, "has_sliding_layers", None)
        if has_window or (has_window is None and config.sliding_window):
            raise Fallback("its attention has a sliding window")
        if not all(is_patched(layer.self_attn) for layer in self.text.layers):
            raise Fallback("its attention layers are not stock")

    def real_length(self, mask: Tensor) -> int:
        """Return the length of the longest prompt. Being causal, a model needs no mask for padding on the right."""
        self.check_plainly_causal()
        if (mask.long().diff() > 0).any():
            raise Fallback("its prompts are padded on the left")
        return int(mask.sum(1).max())


class PaddedPromptEncoder(PromptEncoder):
    """For pipelines that keep the states of their padding too, which sees the prompt but not itself."""

    def plan(self, inputs: Mapping[str, Tensor], padded: bool) -> Plan:
        self.check_plainly_causal()
        return Plan()

    def run(self, forward: Callable[..., object], inputs: Mapping[str, Tensor]) -> BaseModelOutput:
        mask = compat.transformers.expand_mask(inputs["attention_mask"], causal=True)
        output = self.text(inputs["input_ids"], mask, output_hidden_states=True, use_cache=False)
        return BaseModelOutput(hidden_states=output.hidden_states)
