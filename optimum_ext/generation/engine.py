"""A generating model's runtime: its decoder, vision pool and caches."""

from typing import Any

import torch
from torch import Tensor

from .. import compat, patches
from ..compat import Module
from ..errors import Uncovered
from ..graphs import snapshot, trees
from ..graphs.buckets import bucket
from ..graphs.cache import Key, State
from ..graphs.runtime import Runtime
from ..layers.cache import KVCache
from ..models.llama import FAMILIES
from ..options import RunOptions
from ..patches import record
from . import request
from .decoder import Decoder
from .images import tile_tokens
from .prefixes import Prefixes
from .vision import Vision

_BODIES = ("LlavaModel", "LlavaNextModel", "LlavaOnevisionModel", "Idefics3Model", "SmolVLMModel")
_TOWERS = ("CLIPVision", "SiglipVision", "Idefics3Vision", "SmolVLMVision")
_DECODERS = tuple(f"{family}Model" for family in FAMILIES)
_PROMPT_STEP, _CACHE_STEP = 128, 256
_NO_POOL = State(("none",), {})
_IDLE_CACHES = 4  # kept with their graphs between calls


def parts(model: Module) -> tuple[Module, Module | None]:
    """The text decoder, and the module that joins it to a vision tower if there is one."""
    inner = getattr(model, "model", None)
    if inner is None or not patches.origin(model) or not hasattr(model, "lm_head"):
        raise Uncovered("it is not a stock model of a supported family")
    body = inner if patches.origin(inner) in _BODIES else None
    text = inner if body is None else getattr(body, "language_model", None) or body.text_model
    if patches.origin(text) not in _DECODERS:
        raise Uncovered(f"its decoder is a {type(text).__name__}")
    if body is not None:
        tower = compat.tower_body(getattr(body, "vision_tower", body))
        if not (patches.origin(tower) or "").startswith(_TOWERS):
            raise Uncovered(f"its vision tower is a {type(tower).__name__}")
    if "dynamic" in text.rotary_emb.rope_type or text.rotary_emb.rope_type == "longrope":
        raise Uncovered(f"its {text.rotary_emb.rope_type} rotary embedding changes with the length")
    if not all(patches.rule_for(layer.self_attn) for layer in text.layers):
        raise Uncovered("its attention layers are not stock")
    return text, body


def add_cache_writers(model: Module) -> None:
    """Must follow sharding, which sets the head count, and precede quantizing, which looks for these modules."""
    try:
        text, _ = parts(model)
    except Uncovered:
        return
    for layer in text.layers:
        attention = layer.self_attn
        for name in ("k_cache", "v_cache"):
            record.add_child(attention, name, KVCache(attention.k_proj.weight.shape[0] // attention.head_dim))


class Engine(Runtime):
    def __init__(self, model: Module, options: RunOptions) -> None:
        super().__init__(model, options)
        self.idle: list[State] = []  # caches that no call is using, least recently used first
        self.steps = self.reused = 0  # decode steps, and prompt tokens found among the prefixes
        self.era = 0  # rises when the weights change
        self.vision: Vision | None = None
        self.obstacle: str | None = None
        try:
            text, self.body = parts(model)
        except Uncovered as reason:
            self.obstacle = str(reason)
            return
        self.decoder = Decoder(model, text, self.body)
        towers = [] if self.body is None else [self.body, *self.body.children()]
        self.containers = [model, text, *(module for module in towers if hasattr(module, "config"))]
        self._new_stores()

    def _layout(self) -> tuple[Any, ...]:
        """What the caches and the pool are sized by."""
        text = self.decoder.text
        return text.norm.weight.dtype, text.config.vocab_size, self.body and tile_tokens(self.body.config)

    def _new_stores(self) -> None:
        asked = self.options.prefix_cache
        budget = 0 if self.options.measuring else self.backend.prefix_bytes if asked is True else int(asked)
        self.layout = self._layout()
        self.vision = None if self.body is None else Vision(self.body, self.graphs, budget // 4)
        self.prefixes = Prefixes(budget - (self.vision.kept_bytes if self.vision else 0))
        self.probed: Tensor | None = None

    @property
    def pool(self) -> State:
        return self.vision.pool if self.vision else _NO_POOL

    def read(self, kwargs: dict[str, Any], extras: dict[str, Any]) -> request.Call:
        """Raises `Uncovered` where the stock loop must take the call."""
        if reason := self.obstacle or self._passing_obstacle():
            raise Uncovered(reason)
        own = {name: value for name, value in kwargs.items() if name not in ("streamer", "synced_gpus", "tokenizer")}
        return request.read(self.model, self.body, own, extras.get("ignore_eos", False))

    def _passing_obstacle(self) -> str | None:
        if self.model.training or torch.is_autocast_enabled(self.device.type):
            return "the model is in training mode" if self.model.training else "autocast is on"
        # The static loop calls the layers themselves, and would pass over code around them.
        for module in self.containers:
            if reason := snapshot.foreign_code(module):
                return f"its {type(module).__name__} {reason}"
        prepare = vars(self.model).get("prepare_inputs_for_generation")
        adapter = getattr(getattr(prepare, "__self__", None), "active_peft_config", None)
        if prepare and (snapshot.is_foreign(prepare) or getattr(adapter, "is_prompt_learning", False)):
            return "its inputs are rewritten at each step, as by prompt tuning"
        return None

    def refresh(self, thorough: bool = True) -> bool:
        changed = super().refresh()
        self.graphs.epoch += thorough
        if self.layout != self._layout():
            self.clear()
            self._new_stores()
        if thorough and self.prefixes.limit:
            earlier, self.probed = self.probed, self.graphs.run(self.probe, light=True, to_host=True)
            changed |= earlier is None or not torch.equal(earlier, self.probed)
        if changed or self.graphs.obstacle:  # a hook can change what a layer computes at any time
            self.era += 1
            self.prefixes.entries.clear()
            if self.vision:
                self.vision.known.clear()
        return changed

    def probe(self) -> Tensor:
        """A few values of every weight. They show writes through `.data`, as when an adapter is merged."""
        weights = (weight for weight in self.model.parameters() if weight.element_size() > 1)
        return torch.cat([weight.reshape(-1)[:: weight.numel() // 7 + 1] for weight in weights])

    def warm_up(self, key: Key) -> None:
        states = []
        for kind, *sizes in key.states:
            if kind == "pool" and self.vision:
                self.vision.known.clear()  # its first slot is about to be written over
                if sizes[0] > self.vision.slots:
                    self.vision.grow(sizes[0])
            states.append(self.take_cache(*sizes) if kind == "rows" else self.pool)
        if key.function in ("encode", "prefill", "decode"):  # the light ones are quick to build when needed
            function = getattr(self.vision if key.function == "encode" else self.decoder, key.function)
            self.graphs.run(function, *trees.zeros(key.arguments), states=tuple(states))
        if key.states and key.states[0][0] == "rows":
            self.return_cache(states[0])

    def clear(self) -> None:
        super().clear()
        self.idle.clear()

    def prompt_length(self, length: int, step: int | None) -> int:
        return bucket(length, _PROMPT_STEP, step) if self.padded else length

    def cache_length(self, length: int, step: int | None) -> int:
        return bucket(length, _CACHE_STEP, step) if self.bucketed else length

    def take_cache(self, size: int, capacity: int) -> State:
        """A cache for the caller alone, until `return_cache`."""
        spec: tuple[Any, ...] = ("rows", size, capacity)
        for state in self.idle:
            if state.spec == spec:
                self.idle.remove(state)
                return state
        return State(spec, self.decoder.allocate(size, capacity))

    def return_cache(self, state: State) -> None:
        if self.graphs.mode == "capture":  # only a captured graph is tied to one cache's memory
            self.idle.append(state)
        while len(self.idle) > _IDLE_CACHES:
            self.graphs.forget(self.idle.pop(0))
