"""Mistral: Llama with one sliding window for all layers."""

from . import llama


class Mistral(llama.Llama):
    def windows(self) -> list[int | None]:
        return [self.text.config.sliding_window] * len(self.layers)


FAMILY = llama.family("Mistral", Mistral)
