"""Qwen2: Llama with a sliding window in some layers."""

from . import llama


class Qwen2(llama.Llama):
    def windows(self) -> list[int | None]:
        return [layer.self_attn.sliding_window for layer in self.text.layers]


FAMILY = llama.family("Qwen2", Qwen2)
