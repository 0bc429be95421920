"""Every rank checks images that it makes with others against stock's. The device is the first argument."""

import copy
import itertools
import os
import sys
from unittest import mock

import checkpoints
import diffusers as D
import edits
import pytest
import step_caches
import torch
from helpers import assert_draws_as_stock, draw, optimized

import optimum_ext
from optimum_ext.diffusion.network import NetworkRuntime
from optimum_ext.parallel import process_groups, world
from optimum_ext.testing import samples

DEVICE, RANKS = sys.argv[1], world.size()
COMPILES = os.environ.get("PT_HPU_LAZY_MODE") == "0"  # then one family must do
GUIDED = {"flux": {"negative_prompt": "a dog", "true_cfg_scale": 3.0}, **edits.OPTIONS}


def installed(*families):
    return [family for family in families if family in edits.OPTIONS]


def checked(family, **options):
    stock = getattr(checkpoints, family)()
    fast = optimized(stock, DEVICE, **options)
    assert_draws_as_stock(fast, stock, **GUIDED.get(family, {}))
    assert not optimum_ext.report(fast).slow_calls, family
    return fast, stock


def tensor_parallel():
    for family in (
        ["wan"]
        if COMPILES
        else ["flux", "sana", "sd3", "qwen_image", "wan_two_experts", *installed("klein", "z_image")]
    ):
        fast, stock = checked(family, tensor_parallel=True)
        held, whole = (sum(weight.numel() for weight in pipe.transformer.parameters()) for pipe in (fast, stock))
        assert held < 0.9 * whole, family
    unknown = D.UNet2DModel(8, block_out_channels=(8, 8, 8, 8), norm_num_groups=4)
    with pytest.raises(optimum_ext.OptimumExtError, match="Nothing of UNet2DModel can be sharded"):
        optimized(unknown, DEVICE, tensor_parallel=True)


def guidance():
    for family in (
        [] if COMPILES else ["sdxl", "sd3", "flux", "qwen_image", "wan_two_experts", *installed("klein", "z_image")]
    ):
        fast, stock = checked(family, distributed_cfg=True)
        rows, exchanges, whole, exchange = [], [], NetworkRuntime._on_this_rank, process_groups.GuidancePair.exchange

        def counting_rows(network, inputs, rows=rows, whole=whole):
            rows.extend(inputs.get("encoder_hidden_states", inputs.get("cap_feats")) if network.guidance else [])
            return whole(network, inputs)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(NetworkRuntime, "_on_this_rank", counting_rows)
            patch.setattr(
                process_groups.GuidancePair,
                "exchange",
                lambda *a, seen=exchanges, real=exchange: seen.append(1) or real(*a),
            )
            assert_draws_as_stock(fast, stock, **GUIDED.get(family, {}))
        assert len(rows) == len(exchanges) == 4, family
    if not COMPILES:
        fast, stock = checked("flux", distributed_cfg=True)
        for pipe in (fast, stock):
            pipe.transformer.enable_cache(D.PyramidAttentionBroadcastConfig(3, current_timestep_callback=lambda: 500))
        with pytest.warns(UserWarning, match="must see both guidance passes|without graphs"):
            assert_draws_as_stock(fast, stock, **GUIDED["flux"])


class Replacement:
    def __call__(self, *args, **kwargs):
        raise AssertionError("it would attend within its own share")


def context_parallel():
    for family in (
        ["flux"] if COMPILES else ["wan_5b", "qwen_image", *installed("qwen_edit_plus", "klein"), "wan", "flux"]
    ):
        fast, stock = checked(family, context_parallel_size=RANKS)
        if family == "qwen_image":
            assert_draws_as_stock(fast, stock, prompt=["a cat", "two large dogs"])
    if COMPILES:
        return
    fast.transformer.enable_cache(D.FirstBlockCacheConfig())
    names_no_pass = mock.patch.object(fast.transformer, "cache_context")  # which leaves it to stock's hooks
    with names_no_pass, pytest.raises(optimum_ext.OptimumExtError, match="other blocks on each rank"):
        draw(fast)
    fast.transformer.disable_cache()
    layer = fast.transformer.transformer_blocks[0].attn
    layer.set_processor(type(layer.processor)())  # it has not been told of the other ranks
    assert_draws_as_stock(fast, stock)
    layer.set_processor(Replacement())
    with pytest.raises(optimum_ext.OptimumExtError, match="within one rank's tokens"):
        draw(fast)
    if DEVICE == "cpu":  # left to stock, a new processor is silently wrong
        layer.set_processor(type(stock.transformer.transformer_blocks[0].attn.processor)())
        assert samples.error(draw(optimum_ext.unpatch(fast)), draw(stock)) > 1e-3
    with pytest.raises(optimum_ext.OptimumExtError, match="no plan"):
        optimized(checkpoints.sd3(), DEVICE, context_parallel_size=RANKS)
    for family in installed("z_image"):
        with pytest.raises(optimum_ext.OptimumExtError, match="no plan for context parallelism in ZImage"):
            optimized(edits.build(family), DEVICE, context_parallel_size=RANKS)
    if RANKS == 4:
        checked("qwen_image", context_parallel_size=2, distributed_cfg=True)


def with_step_caches(families, before=False, **options):
    for kind, family in itertools.product(step_caches.KINDS, ["flux"] if COMPILES else families):
        stock = step_caches.build(family)
        fast = copy.deepcopy(stock)
        step_caches.enable(kind, family, stock, *([fast] if before else []))
        optimum_ext.optimize(fast, device=DEVICE, dtype=torch.float32, **options)
        step_caches.enable(kind, family, *([] if before else [fast]))
        with step_caches.counting_passes(stock) as counts:
            assert_draws_as_stock(fast, stock, **step_caches.options(family))
        report = optimum_ext.report(fast)
        copies = RANKS // 2 if "distributed_cfg" in options else RANKS  # of each pass
        assert sum(world.gather(report.skipped_steps)) == copies * counts["skipped"] > 0, (kind, family)
        assert not report.slow_calls


with torch.no_grad(), edits.small_sources():
    tensor_parallel()
    guidance()
    if not COMPILES:
        with_step_caches(["flux", "wan"], distributed_cfg=True)
        with_step_caches(["flux"], tensor_parallel=True)
    if hasattr(D, "ContextParallelConfig"):
        context_parallel()
        with_step_caches(["flux", "qwen_image", "wan"], context_parallel_size=RANKS)
        if not COMPILES:
            with_step_caches(["qwen_image", "wan"], before=True, context_parallel_size=RANKS)
print(f"rank {world.rank()} passed")
