"""A denoiser, a ControlNet, a large text encoder or half of a VAE, called through the graph cache."""

import functools
from collections.abc import Callable, Hashable
from numbers import Real
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .. import compat, models
from ..errors import Fallback
from ..forward_context import get_forward_context, set_forward_context, with_precomputed
from ..graphs import layer_compiler, trees, weights
from ..graphs.cache import Shape
from ..locks import releases_locks
from ..models.base.denoiser import KeysAndValues, Plan
from ..options import RunOptions
from ..parallel import context_parallel, process_groups
from ..patches import provenance, record
from ..runtime.base import Runtime
from ..runtime.no_backward import needs_autograd, refuse_backward
from ..runtime.saved_graphs.arguments import describe, placeholders
from ..runtime.stock_calls import Keywords, as_keywords, moved_keywords
from .guidance import DistributedGuidance
from .pipeline_call import PipelineCall
from .step_cache import STEP_CACHES, StepCache

T = TypeVar("T")
_MAX_PLANS = 4  # a step needs one for each guidance pass


def networks(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if models.is_denoiser(module)]


def install(module: nn.Module, options: RunOptions) -> None:
    record.override(module, "forward", forward)
    NetworkRuntime.attach(module, options)


@releases_locks
def forward(network: nn.Module, *args: object, **kwargs: object) -> object:
    runtime = NetworkRuntime.of(network)
    with runtime.backend.graphs.lock:
        return runtime(as_keywords(network, "forward", args, kwargs))


# Each of these two holds its sources too, so that no other tensor can take their identity.


class _ProjectedPrompt(NamedTuple):
    identity: Hashable
    source: Tensor
    keys_and_values: KeysAndValues


class _CachedPlan(NamedTuple):
    sources: tuple[object, ...]
    plan: Plan


class NetworkRuntime(Runtime):
    def __init__(self, model: nn.Module, options: RunOptions) -> None:
        super().__init__(model, options)
        self.denoiser = models.denoiser_of(model)
        blocks = self.denoiser.layers
        layers = blocks + self.denoiser.tower_layers
        self.graphs.compile_by_layer(layers, self.denoiser.cross_attentions())
        self.step_caches = {kind: STEP_CACHES[kind](model, blocks, self.denoise) for kind in self.denoiser.step_caches}
        self.skipped_steps = 0
        for block in blocks if self.step_caches else ():
            provenance.STEP_CACHES.set(block, self.denoiser.step_caches)
        if self.backend.graphs.is_lazy or self.step_caches:
            layer_compiler.intercept(layers)
            self.watcher.refresh()  # what was done just now is no change
        self.guidance: DistributedGuidance | None = None
        if options.distributed_cfg:
            self.guidance = DistributedGuidance(process_groups.guidance_pair(options.context_ranks))
        self.call: PipelineCall | None = None
        # These last for one pipeline call.
        self.is_checked = False  # whether the model has been compared with its snapshot
        self.has_foreign_hook = False  # such as a cache of diffusers' that is left to stock
        self.prompt: _ProjectedPrompt | None = None
        self.plans: dict[Hashable, _CachedPlan] = {}

    @releases_locks
    def enter(self, call: PipelineCall | None) -> None:
        """Begin a pipeline call, or with None end it. Results are carried over only between the steps of one.

        Between calls a weight can be written through `.data`, as fusing a LoRA does, and that leaves no trace.
        """
        with self.lock:
            self.call = call
            self.is_checked = False
            self.prompt = None
            self.plans = {}
            if self.guidance and call:
                self.guidance.first_result = None
                self.has_foreign_hook = any(map(provenance.foreign_diffusers_hook, self.model.modules()))
            if call and self.step_cache:
                self.step_cache.forget()  # what an interrupted call has left

    @property
    def step_cache(self) -> StepCache | None:
        """The one that is enabled on the model, if it is of a kind that keeps its graphs."""
        return next((cache for cache in self.step_caches.values() if cache.is_enabled), None)

    def __call__(self, inputs: Keywords) -> object:
        if self.guidance is None or not (self.call and self.call.is_running_here):
            return self._on_this_rank(inputs)
        if not self.call.is_guided:
            self.note_slow_path("this call has no guidance passes to share, so both ranks do the same work")
            result = self._on_this_rank(inputs)
            return self.guidance.from_first_rank(result) if self.step_cache else result  # their caches may differ
        if self.has_foreign_hook or (self.step_cache and not self.step_cache.knows_its_pass):
            self.note_slow_path("its step cache must see both guidance passes, so both ranks do the same work")
            return self._on_this_rank(inputs)
        if not self.denoiser.batches_guidance:
            return self.guidance.in_two_calls(self._on_this_rank, inputs, self.device)
        return self.guidance.in_one_batch(self._on_this_rank, inputs)

    def _on_this_rank(self, inputs: Keywords) -> object:
        if self.denoiser.takes(inputs) and not needs_autograd(self.model, *inputs.values()):
            try:
                with self.exclusive():
                    in_pipeline = self.call is not None and self.call.is_running_here
                    self._drop_stale(in_pipeline)
                    result = self._in_graph(inputs, in_pipeline)
                    self.fast_calls += 1
                return refuse_backward(self.model, result)
            except Fallback as reason:
                self.note_slow_path(f"{reason}, so it runs without graphs")
        context_parallel.check_stock_caches(self.model)
        if rule := models.RULES.find(self.model):  # whose `forward` ours has replaced
            return rule.forward(self.model, **moved_keywords(inputs, self.device))
        return record.stock(self.model, "forward")(**moved_keywords(inputs, self.device))

    def warm_up(self, shape: Shape) -> None:
        if shape["work"] == "layer":
            self.graphs.warm_up_layers(self.denoiser.layers, placeholders(shape["arguments"]), shape)
        elif shape["work"] == "planned":
            self._run(self.denoise, placeholders(shape["arguments"]), None, None, shape=shape)
        else:
            self._in_graph(placeholders(shape["arguments"]), shape["in_pipeline"], warming_up=True)
            self.enter(None)

    def _drop_stale(self, in_pipeline: bool) -> None:
        """Drop what may be stale. A callback can write to a weight or a prompt through `.data`, unseen."""
        is_first = not (in_pipeline and self.is_checked)
        if is_first or (self.call and self.call.has_callback):
            context_parallel.check_processors(self.model)
            if self.refresh() or is_first or self.denoiser.plan_reads_prompt:
                self.plans = {}
            self.prompt = None
            self.is_checked = in_pipeline
            self.graphs.invalidate_inputs()

    def _in_graph(self, given: Keywords, in_pipeline: bool, warming_up: bool = False) -> object:
        plan, lora_scale = self._plan(given), _lora_scale(given)
        names = self.denoiser.tensor_arguments
        numbers = {name: torch.tensor(float(given[name])) for name in names if isinstance(given.get(name), Real)}
        inputs = {**given, **numbers, **plan.inputs}
        shape = {"work": "forward", "arguments": describe(given), "in_pipeline": in_pipeline}
        if self.denoiser.plan_reads_values:
            shape = {"work": "planned", "arguments": describe(inputs)}
        keys_and_values = None
        if in_pipeline:
            keys_and_values = self._projected_prompt(given.get("encoder_hidden_states"), lora_scale, shape)
        arguments = (inputs, keys_and_values, plan.tables)
        run = functools.partial(self._run, shape=shape, lora_scale=lora_scale)
        if (cache := self.step_cache) is None:
            result = run(self.denoise, *arguments)
        elif warming_up:
            result = cache.warm_up(run, arguments)
        else:
            result, is_skipped = cache.step(run, arguments)
            self.skipped_steps += is_skipped
        return self.denoiser.finish(result, given)

    def _run(self, function: Callable[..., T], *arguments: object, shape: Shape, lora_scale: float = 1.0) -> T:
        # diffusers writes the scale into the layers, where a compiled layer's key would not see it.
        context = get_forward_context()._replace(lora_scale=lora_scale)
        if self.backend.graphs.is_lazy:
            context = context._replace(run_layer=self._launch_and_run)
        with set_forward_context(context):
            result = self.graphs.run(function, *arguments, shape=shape, to_host=self.denoiser.answers_on_host)
        if self.denoiser.ends_step:
            self.backend.graphs.mark_step()
        return result

    def _identity(self, source: object) -> Hashable:
        """Identify a value by what it views. Splitting work between ranks makes a new view at every step."""
        if not isinstance(source, Tensor):
            return repr(source)
        base = source if source._base is None else source._base
        return weights.version(base, self.backend.device), source.storage_offset(), source.shape, source.stride()

    def _plan(self, inputs: Keywords) -> Plan:
        sources = self.denoiser.plan_sources(inputs)
        identity = tuple(map(self._identity, sources))
        if identity not in self.plans:
            plan = self.denoiser.plan(inputs, self.padded)
            if not self.graphs.captures:  # a captured graph copies it into buffers of its own
                plan = Plan(*trees.moved((plan.tables, dict(plan.inputs)), self.device))
            if len(self.plans) == _MAX_PLANS:
                self.plans = {}
            self.plans[identity] = _CachedPlan(sources, plan)
        return self.plans[identity].plan

    def _projected_prompt(self, text: object, lora_scale: float, shape: Shape) -> KeysAndValues | None:
        """Return the cross-attention keys and values, which are computed once for each prompt."""
        if not (self.denoiser.cross_attentions() and isinstance(text, Tensor)) or self.graphs.fallback_reason:
            return None
        identity = (self._identity(text), lora_scale)
        if self.prompt is None or self.prompt.identity != identity:
            self.prompt = _ProjectedPrompt(identity, text, self.graphs.run(self.project, text, lora_scale, shape=shape))
        return self.prompt.keys_and_values

    # What follows runs in graphs.

    def _launch_and_run(self, block: nn.Module, args: tuple[object, ...], kwargs: Keywords) -> object:
        """Launch the work before a block. A lazy device then compiles one block for all, and not one long graph."""
        self.backend.graphs.mark_step()
        return record.stock(block, "forward")(*args, **kwargs)

    def project(self, text: Tensor, lora_scale: float) -> KeysAndValues:
        with compat.diffusers.lora_scaled(self.model, lora_scale):
            return self.denoiser.project(text)

    def denoise(
        self, inputs: Keywords, keys_and_values: KeysAndValues | None, rotary_tables: tuple[Tensor, ...] | None
    ) -> object:
        precomputed: dict[nn.Module, tuple[Tensor, ...]] = {}
        if keys_and_values:
            precomputed.update(zip(self.denoiser.cross_attentions(), keys_and_values, strict=True))
        if rotary_tables and self.denoiser.rotary is not None:
            precomputed[self.denoiser.rotary] = rotary_tables
        with with_precomputed(precomputed):
            result = self.denoiser.run(record.stock(self.model, "forward"), inputs)
        if compat.diffusers.context_parallel(self.model) is None:
            return result
        return trees.map_tensors(compat.diffusers.arrived, result)


def _lora_scale(inputs: Keywords) -> float:
    for name, options in inputs.items():
        if name.endswith("attention_kwargs") and options:
            return options.get("scale", 1.0)
    return 1.0
