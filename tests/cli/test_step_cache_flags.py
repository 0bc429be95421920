"""`--step_cache` in the commands, `verify` and the server, against stock with diffusers' own hooks."""

import base64
import io
import json
from pathlib import Path

import diffusers as D
import pytest
import step_caches
from editing import alike, photograph, skip_unless_installed, stock_image
from PIL import Image
from serving import served
from targets import ROOT, spawn

from optimum_ext.cli import main

needs_mag = pytest.mark.skipif("mag" not in step_caches.KINDS, reason="this diffusers has no MagCache")
SIZE = {"height": 32, "width": 32}


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flux")
    step_caches.build("flux").save_pretrained(folder)
    return folder


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, folder, flags):
        settings = "--num_inference_steps 8 --height 32 --width 32"
        words = f"{command} --model_name_or_path {folder} {settings} {flags}".split()
        return main([*words, "--prompts", "a hat"])

    return run


def cached_stock_image(config, kind=D.FluxPipeline, steps=8, **options):
    """Stock's image, and the passes that it skipped."""
    stock = kind(**step_caches.build("flux").components)
    stock.set_progress_bar_config(disable=True)
    stock.transformer.enable_cache(config)
    with step_caches.counting_passes(stock) as counts:
        image = stock_image(stock, num_inference_steps=steps, **SIZE, **options)
    assert 0 < counts["skipped"] < counts["passes"]
    return image, counts["skipped"]


def outcome():
    return Image.open("out/image_1.png"), json.loads(Path("out/results.json").read_text())


@pytest.mark.on("cpu", "gaudi-lazy")
@pytest.mark.oldest
def test_the_first_block_cache_gives_stocks_image_and_is_recorded(run, flux, capsys):
    assert run("text-to-image", flux, "--step_cache first_block --step_cache_threshold 0.7 --image_save_dir out") == 0
    image, results = outcome()
    expected, skipped = cached_stock_image(D.FirstBlockCacheConfig(0.7))
    assert alike(image, expected) and results["skipped_steps"] == skipped
    assert (results["settings"]["step_cache"], results["settings"]["step_cache_threshold"]) == ("first_block", 0.7)
    assert f"skipped steps: {skipped}" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(D, "ContextParallelConfig"), reason="this diffusers has no context parallelism")
def test_two_ranks_share_the_tokens_under_the_first_block_cache(flux, tmp_path):
    script = ROOT / "examples/stable-diffusion/text_to_image_generation.py"
    flags = "--num_inference_steps 8 --height 32 --width 32 --context_parallel_size 2"
    cache = f"--step_cache first_block --step_cache_threshold 0.7 --image_save_dir {tmp_path}"
    spawn(2, script, "--model_name_or_path", flux, "--prompts", "a hat", *f"{flags} {cache}".split())
    expected, _ = cached_stock_image(D.FirstBlockCacheConfig(0.7))
    assert alike(Image.open(tmp_path / "image_1.png"), expected)


@needs_mag
def test_with_a_strength_magcache_has_the_ratios_of_the_steps_that_run(run, flux):
    photograph(32, 32).save("source.png")
    ratios = [0.5, 0.5, 0.5, 0.5, 1.0, 1.0, 0.5, 1.0]
    flags = f"--src_image_path source.png --strength 0.5 --step_cache mag --mag_ratios {' '.join(map(str, ratios))}"
    assert run("image-to-image", flux, f"{flags} --image_save_dir out") == 0
    config = D.MagCacheConfig(num_inference_steps=4, mag_ratios=ratios[4:])
    expected, skipped = cached_stock_image(config, D.FluxImg2ImgPipeline, image=photograph(32, 32), strength=0.5)
    image, results = outcome()
    assert alike(image, expected) and results["skipped_steps"] == skipped == 2


def test_a_cache_that_skips_nothing_is_named(run, flux):
    with pytest.warns(UserWarning, match="skipped no step"):
        assert run("text-to-image", flux, "--step_cache first_block --step_cache_threshold 0 --image_save_dir out") == 0


@pytest.mark.parametrize(
    ("family", "flags", "cause"),
    [
        ("flux", "--step_cache_threshold 0.1", "needs --step_cache"),
        ("flux", "--step_cache first_block --mag_ratios 1", "needs --step_cache mag"),
        ("sd", "--step_cache first_block", "UNet2DConditionModel, which takes no --step_cache"),
        ("klein", "--step_cache first_block", "Use mag"),
        pytest.param("qwen_image", "--step_cache mag", "needs this model's --mag_ratios", marks=needs_mag),
        pytest.param("wan_two_experts", "--step_cache mag --mag_ratios 1", "has two", marks=needs_mag),
    ],
)
def test_refusals(family, flags, cause, run, pipeline_folder, capsys):
    skip_unless_installed(family)
    assert run("text-to-video" if "wan" in family else "text-to-image", pipeline_folder(family), flags) != 0
    assert cause in capsys.readouterr().err


@needs_mag
@pytest.mark.versions
def test_flux_2_takes_magcache_where_diffusers_does(run, pipeline_folder, capsys):
    skip_unless_installed("klein")
    status = run("text-to-image", pipeline_folder("klein"), "--step_cache mag --mag_ratios 1 --image_save_dir out")
    if step_caches.CACHES_FLUX2:
        assert status == 0 and outcome()[1]["skipped_steps"]
    else:
        assert status == 1 and "takes no --step_cache. Upgrade it." in capsys.readouterr().err


def test_verify_measures_the_cache_against_none(run, flux, capsys):
    flags = "--step_cache first_block --step_cache_threshold 0.7 --json figures.json"
    assert run("verify text-to-image", flux, flags) == 0
    figures = json.loads(Path("figures.json").read_text())["figures"]
    cache = figures["step_cache"]
    assert cache["skipped_steps"] == cached_stock_image(D.FirstBlockCacheConfig(0.7))[1]
    assert 10 < cache["lowest_psnr"] < 70
    printed = capsys.readouterr().out
    assert f"{cache['speedup']:.2f} times, against no cache" in printed
    assert f"{cache['lowest_psnr']:.1f} dB, against no cache" in printed


@needs_mag
@pytest.mark.on("gaudi-lazy")
def test_the_server_fits_magcache_to_each_request_and_builds_no_graph(flux):
    with served(flux, "--step_cache", "mag", "--image_sizes", "32x32") as server:
        built = server.metrics()["graphs_built_total"]
        for steps in (12, 8):
            skipped_before = server.metrics()["skipped_steps_total"]
            extras = {"seed": 42, "num_inference_steps": steps}
            (entry,) = server.client.images.generate(prompt="a hat", extra_body=extras).data
            config = D.MagCacheConfig(num_inference_steps=steps, mag_ratios=D.hooks.mag_cache.FLUX_MAG_RATIOS)
            expected, skipped = cached_stock_image(config, steps=steps)
            assert alike(Image.open(io.BytesIO(base64.b64decode(entry.b64_json))), expected)
            assert server.metrics()["skipped_steps_total"] - skipped_before == skipped
        assert server.metrics()["graphs_built_total"] == built
