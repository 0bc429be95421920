"""Pipelines and settings with which diffusers' step caches skip some steps, but not all."""

import collections
import contextlib

import checkpoints
import diffusers as D
import edits
from packaging.version import Version

from optimum_ext.testing import samples

STEPS = 8
KINDS = ["first_block", "mag"] if "MagCacheConfig" in dir(D) else ["first_block"]
CACHES_FLUX2 = Version(D.__version__) >= Version("0.42")
OPTIONS = {
    "flux": {"negative_prompt": "a dog", "true_cfg_scale": 3.0},
    "klein": edits.CALLS["klein"][1],
}
THRESHOLDS = {"flux": 0.7, "qwen_image": 1.0, "wan": 1.0, "wan_two_experts": 0.7}


def build(family):
    pipe = getattr(checkpoints, family)()
    if family == "flux":
        pipe.transformer = samples.flux(num_layers=2)
    return pipe


def config(kind, family):
    if kind == "first_block":
        return D.FirstBlockCacheConfig(threshold=THRESHOLDS[family])
    ratios = [1.0, 0.9, 0.98, 0.99, 0.9, 0.99, 0.99, 0.995]
    return D.MagCacheConfig(threshold=0.06, max_skip_steps=2, num_inference_steps=STEPS, mag_ratios=ratios)


def enable(kind, family, *pipes):
    for pipe in pipes:
        for name in ("transformer", "transformer_2"):
            if (model := getattr(pipe, name, None)) is not None:
                model.enable_cache(config(kind, family))


def options(family):
    return {"num_inference_steps": STEPS, **OPTIONS.get(family, {})}


@contextlib.contextmanager
def counting_passes(stock):
    """Count stock's passes, and those in which its last block computes nothing."""
    counts = collections.Counter()
    with contextlib.ExitStack() as hooks:
        for model in filter(None, (stock.transformer, getattr(stock, "transformer_2", None))):
            last_block = [block for block in model.modules() if type(block).__name__ in model._repeated_blocks][-1]
            attention = getattr(last_block, "attn", None) or last_block.attn1
            hooks.enter_context(model.register_forward_hook(lambda *_: counts.update(passes=1, skipped=1)))
            hooks.enter_context(attention.register_forward_hook(lambda *_: counts.update(skipped=-1)))
        yield counts
