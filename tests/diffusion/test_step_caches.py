"""diffusers' first-block cache and MagCache: stock's image with that cache, from graphs."""

import diffusers as D
import edits
import pytest
import step_caches
import torch
from helpers import assert_draws_as_stock, draw, optimized
from step_caches import KINDS, counting_passes, enable, options
from targets import GRAPHS

import optimum_ext
from optimum_ext.compat.diffusers_caches import config_of
from optimum_ext.testing import samples
from optimum_ext.testing.samples import error

pytestmark = pytest.mark.on("cpu", *GRAPHS)
each_kind = pytest.mark.parametrize("kind", KINDS)
needs_mag = pytest.mark.skipif("mag" not in KINDS, reason="this diffusers has no MagCache")
CASES = [(kind, family) for kind in KINDS for family in ("flux", "qwen_image", "wan_two_experts")]
if step_caches.CACHES_FLUX2:
    CASES.append(("mag", "klein"))


def cached_pair(kind, family, device):
    stock = step_caches.build(family)
    fast = optimized(stock, device)
    enable(kind, family, fast, stock)
    return fast, stock


@pytest.mark.versions
@pytest.mark.parametrize(("kind", "family"), CASES)
def test_it_skips_the_steps_that_stock_skips(kind, family, device):
    fast, stock = cached_pair(kind, family, device)
    with counting_passes(stock) as counts:
        cached = assert_draws_as_stock(fast, stock, **options(family))
    report = optimum_ext.report(fast)
    assert 0 < report.skipped_steps == counts["skipped"] < counts["passes"] and "skipped steps" in str(report)
    assert not report.slow_calls and not report.obstacle
    for pipe in (fast, stock):
        for model in filter(None, (pipe.transformer, getattr(pipe, "transformer_2", None))):
            model.disable_cache()
    assert error(assert_draws_as_stock(fast, stock, **options(family)), cached) > 1e-3
    assert optimum_ext.report(fast).skipped_steps == report.skipped_steps


@pytest.mark.on("gaudi-lazy", "gaudi-eager")
@each_kind
def test_graphs_replay_and_a_step_reads_at_most_once(kind, target):
    import simcard

    fast, stock = cached_pair(kind, "flux", "hpu")
    assert_draws_as_stock(fast, stock, **options("flux"))
    before = optimum_ext.report(fast)
    with simcard.counting() as cached:
        draw(fast, **options("flux"), prompt="a fox")
    after = optimum_ext.report(fast)
    assert after.skipped_steps > before.skipped_steps and after.graphs_built == before.graphs_built
    assert not cached["capture"] and not cached["compile"] and after.replays - before.replays >= 16
    fast.transformer.disable_cache()
    with simcard.counting() as plain:
        draw(fast, **options("flux"), prompt="a fox")
    if target == "gaudi-lazy":
        assert not cached["graphs"]
        assert cached["reads"] - plain["reads"] == (14 if kind == "first_block" else 0)  # the first step needs none


@each_kind
def test_an_interrupted_call_leaves_nothing_behind(kind, device):
    def interrupt(pipe, step, timestep, tensors):
        return {} if step < 2 else 1 / 0

    fast, stock = cached_pair(kind, "flux", device)
    with pytest.raises(ZeroDivisionError):
        draw(fast, seed=1, prompt="a fox", callback_on_step_end=interrupt, **options("flux"))
    assert_draws_as_stock(fast, stock, **options("flux"))


def test_a_controlnet_still_adds_to_skipped_blocks(device):
    base = step_caches.build("flux")
    control = D.FluxControlNetModel.from_transformer(base.transformer, 1, 1, 16, 4)
    stock = D.FluxControlNetPipeline(**base.components, controlnet=samples.randomized(control))
    fast = optimized(stock, device)
    enable("first_block", "flux", fast, stock)
    with fast.transformer.cache_context("cond"), stock.transformer.cache_context("cond"):  # for older pipelines
        assert_draws_as_stock(fast, stock, control_image=edits.PHOTO, num_inference_steps=8)
    assert optimum_ext.report(fast).skipped_steps


@pytest.mark.on("gaudi-lazy")
@each_kind
def test_saved_graphs_cover_both_kinds_of_step(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("PT_HPU_RECIPE_CACHE_CONFIG", f"{tmp_path / 'recipes'},false,8192")
    (first, stock), (second, _) = cached_pair(kind, "flux", "hpu"), cached_pair(kind, "flux", "hpu")
    draw(first, **options("flux"))
    optimum_ext.save_graphs(first, tmp_path / "graphs")
    optimum_ext.load_graphs(second, tmp_path / "graphs")
    built = optimum_ext.report(second).graphs_built
    assert_draws_as_stock(second, stock, **options("flux"))
    assert optimum_ext.report(second).graphs_built == built > 0


@needs_mag
@pytest.mark.on("cpu")
def test_steps_past_the_last_ratio(device):
    fast, stock = cached_pair("mag", "flux", device)
    for pipe in (fast, stock):
        config_of(pipe.transformer).num_inference_steps = 11
    assert_draws_as_stock(fast, stock, num_inference_steps=11)


@needs_mag
@pytest.mark.on(*GRAPHS)
def test_calibration_is_left_to_stock(device, capsys):
    fast = optimized(step_caches.build("flux"), device)
    fast.transformer.enable_cache(D.MagCacheConfig(calibrate=True, num_inference_steps=4))
    with pytest.warns(UserWarning, match="has diffusers' hook mag_cache"):
        draw(fast)
    assert "Calibration Complete" in capsys.readouterr().out


@pytest.mark.on("cpu", "gaudi-lazy")
def test_it_works_in_fp8(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stock = step_caches.build("flux")
    measuring = optimized(stock, device, quant_config="maxabs_measure")
    draw(measuring)
    optimum_ext.finish_measurement(measuring)
    fast = optimized(stock, device, quant_config="maxabs_quant")
    for pipe in (fast, stock):
        pipe.transformer.enable_cache(D.FirstBlockCacheConfig(threshold=9.0))
    assert error(draw(fast), draw(stock)) < 0.15 and optimum_ext.report(fast).skipped_steps == 3
    assert fast.transformer.proj_out.weight.dtype == torch.float8_e4m3fn
