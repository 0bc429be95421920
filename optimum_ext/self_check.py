"""Comparing the fast path with stock on a sample model of each family, before a user's model takes it.

The fast path redoes some of the libraries' work, such as building masks and rotary tables, and a new release can
change that work without notice. A class whose sample fails, or gives other values than stock, is marked as
unrecognised. Models that hold such a class take the stock path for the rest of the process.
"""

import copy
import functools
import os
import sys
import threading
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from . import models, patches
from .diffusion import autoencoder
from .embedding import towers
from .errors import cause_of
from .forward_context import with_precomputed
from .generation import generate
from .generation.shared_engine import add_cache_writers
from .graphs import trees
from .options import PatchOptions, RunOptions
from .patches import origin, provenance, record
from .runtime.base import runtimes_of
from .testing.cases import CASES, Case, Job
from .testing.isolation import isolated
from .testing.samples import error

SWITCH = "OPTIMUM_EXT_SELF_CHECK"  # "0" turns it off
_TOLERANCE = 1e-4  # relative; rounding in fp32 stays below 1e-5
_STEPS = 3

_lock = threading.Lock()
_checked: dict[Case, bool] = {}  # true if its whole fast path was checked, and false if only its patched layers were


def run(target: "patches.Target | None", layers_only: bool = False) -> None:
    """Check the families in a model or pipeline, or with None all of them. Each is checked once in a process."""
    if os.environ.get(SWITCH) == "0":
        return
    cases = [case for case in CASES.values() if case.is_installed]
    if target is not None:
        classes = {origin(module) for _, module in patches.named_modules(target)}
        cases = [case for case in cases if classes.intersection(case.classes)]
    with _lock:
        for case in cases:
            if case not in _checked or not (layers_only or _checked[case]):
                with isolated():
                    _check(case, layers_only)


def _check(case: Case, layers_only: bool) -> None:
    try:
        sample = _Sample(case)
    except Exception as failure:
        problem: str | None = _describe(failure)
    else:
        if sample.runs_foreign_code:  # such as optimum-habana's, so there is no stock to compare with
            return
        if case not in _checked:
            _check_layers(sample)
        problem = None if layers_only else sample.compare(sample.run_fast_path)
    if problem:
        for name in case.classes:
            models.mark_unrecognised(name, _reason(name, problem))
    _checked[case] = not layers_only


def _check_layers(sample: "_Sample") -> None:
    """Patch one class of layer at a time, so that only those which differ are left unpatched."""
    for name in dict.fromkeys(origin(module) for module in sample.model.modules() if models.RULES.find(module)):
        if problem := sample.compare(functools.partial(sample.run_patched, name)):
            models.mark_unrecognised(name, _reason(name, problem))


def _describe(failure: Exception) -> str:
    return f"{type(failure).__name__}: {cause_of(failure)}"


def _reason(class_name: str, problem: str) -> str:
    libraries = [sys.modules[name] for name in ("transformers", "diffusers")]
    releases = " and ".join(f"{library.__name__} {library.__version__}" for library in libraries)
    return f"{class_name} failed the self-check under {releases} ({problem})"


class _Sample:
    """A case's model and inputs, and the ways to run them. Each way returns the values to compare."""

    def __init__(self, case: Case) -> None:
        self.job = case.job
        self.model = case.build()
        patches.unpatch(self.model)  # a global `patch()` may be on
        self.runs_foreign_code = any(provenance.foreign_method(type(module)) for module in self.model.modules())
        self.inputs = {} if self.runs_foreign_code else dict(case.make_inputs(self.model))

    @functools.cached_property
    def expected(self) -> Tensor:
        return self._call(self.model)

    def compare(self, run: Callable[[], Tensor]) -> str | None:
        """Say how the result of `run` departs from stock's, if it does."""
        try:
            difference = error(run(), self.expected)
        except Exception as failure:  # a change in a library can show as any kind
            return _describe(failure)
        return None if difference < _TOLERANCE else f"its values differ from stock's by {difference:.1e}"

    def run_patched(self, class_name: str) -> Tensor:
        model = copy.deepcopy(self.model)
        for module in [module for module in model.modules() if origin(module) == class_name]:
            patches.patch_layer(module, models.RULES.by_class[class_name], PatchOptions())
        return self._call(model)

    def run_fast_path(self) -> Tensor:
        model = copy.deepcopy(self.model)
        if any(map(models.RULES.find, model.modules())):
            patches.patch(model, PatchOptions(), models.RULES)
        if self.job is Job.DENOISE:
            return _values(_denoise(model, self.inputs))
        options = RunOptions(graphs="off", prefix_cache=False)
        if self.job is Job.GENERATE:
            add_cache_writers(model)
            generate.install(model, options)
        elif self.job is Job.AUTOENCODE:
            autoencoder.install(model, options)
        else:
            for tower in towers.find(model):
                towers.install(tower, options)
                towers.TowerRuntime.of(tower).bucketed = True  # as on a card; a CPU would leave a tower to stock
        values = self._call(model)
        for runtime in runtimes_of(model).values():
            if not runtime.fast_calls:
                raise RuntimeError(", ".join(runtime.slow_calls))
        return values

    def _call(self, model: PreTrainedModel) -> Tensor:
        if self.job is Job.GENERATE:
            lengths = {"min_new_tokens": _STEPS, "max_new_tokens": _STEPS}
            output = model.generate(**self.inputs, **lengths, output_logits=True, return_dict_in_generate=True)
            return torch.stack(output.logits)
        if self.job is Job.AUTOENCODE:  # a single frame takes a path of its own
            video = self.inputs["sample"]
            assert isinstance(video, Tensor)
            return _values([model(video), model(video[:, :, :1])])
        output = model(**self.inputs)
        return output.logits_per_image if self.job is Job.EMBED else _values(output)


def _denoise(model: nn.Module, inputs: Mapping[str, object]) -> object:
    """Run a network as a pipeline on a card would: padded, with a plan, and with its prompt projected beforehand."""
    denoiser, given = models.denoiser_of(model), dict(inputs)
    plan = denoiser.plan(given, padded=True)
    precomputed: dict[nn.Module, tuple[Tensor, ...]] = {}
    text = given.get("encoder_hidden_states")
    if denoiser.cross_attentions() and isinstance(text, Tensor):
        precomputed.update(zip(denoiser.cross_attentions(), denoiser.project(text), strict=True))
    if plan.tables and denoiser.rotary is not None:
        precomputed[denoiser.rotary] = plan.tables
    with with_precomputed(precomputed):
        return denoiser.finish(denoiser.run(record.stock(model, "forward"), {**given, **plan.inputs}), given)


def _values(output: object) -> Tensor:
    """Flatten what a pipeline reads of a network's output: its last hidden states, or else all of it."""
    if hidden_states := getattr(output, "hidden_states", None):
        return hidden_states[-1]
    tensors, _ = trees.flatten(output)
    return torch.cat([tensor.flatten() for tensor in tensors])
