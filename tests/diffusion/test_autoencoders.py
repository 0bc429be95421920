"""VAEs: the causal ones in graphs, tiles, and the device's memory."""

import copy
import functools

import checkpoints
import pytest
import torch
from helpers import draw, optimized
from targets import GRAPHS

import optimum_ext
from optimum_ext.compat.diffusers import can_tile
from optimum_ext.testing import samples
from optimum_ext.testing.samples import error

pytestmark = pytest.mark.on("cpu", *GRAPHS)
LEVELS = {"dim_mult": [1, 2, 2], "temperal_downsample": [True, True]}
PATCHES = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "decoder_base_dim": 6}
VAES = {
    "wan": functools.partial(samples.video_vae, **LEVELS),
    "wan_2_2": functools.partial(samples.video_vae, **LEVELS, **PATCHES),
    "qwen_image": functools.partial(samples.video_vae, "QwenImage", **LEVELS),
    "image": samples.vae,
}
CAUSAL = ["wan", "wan_2_2", "qwen_image"]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def pair(stock, device, **options):
    """Optimize a copy of a VAE as a part of a pipeline."""
    pipe = checkpoints.wan()
    pipe.vae = copy.deepcopy(stock)
    return optimum_ext.optimize(pipe, device=device, dtype=torch.float32, **options).vae, stock


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_decodes_as_stock(fast, stock, latents):
    video = fast.decode(latents.to(fast.device)).sample
    assert video.device == fast.device and error(video, stock.decode(latents).sample) < 1e-5


def assert_encodes_as_stock(fast, stock, video):
    latents = fast.encode(video.to(fast.device)).latent_dist.parameters
    assert latents.device == fast.device and error(latents, stock.encode(video).latent_dist.parameters) < 1e-5


def tile(*vaes):
    for vae in vaes:
        ratio = getattr(vae, "spatial_compression_ratio", None)
        vae.enable_tiling(*([4 * ratio, 4 * ratio, 3 * ratio, 3 * ratio] if hasattr(vae, "clear_cache") else []))


@pytest.mark.oldest
@pytest.mark.parametrize("name", CAUSAL)
def test_videos_of_any_length_share_their_graphs(name, device):
    fast, stock = pair(VAES[name](), device)
    for chunks in (3, 1, 5, 2):
        assert_decodes_as_stock(fast, stock, random(2, 4, chunks, 2, 3))
        assert_encodes_as_stock(fast, stock, random(2, 3, 4 * chunks - 3, 8, 16))
    report = optimum_ext.report(fast)
    assert report.fast_calls == 2 * 11 and not report.slow_calls
    assert report.graphs_built == (0 if device == "cpu" else 2 * 4)  # three for a video, and one for a single frame


@pytest.mark.parametrize("name", ["wan", "qwen_image"])
def test_a_causal_vae_without_a_pipeline(name, device):
    stock = VAES[name]()
    fast = optimized(stock, device)
    assert_decodes_as_stock(fast, stock, random(1, 4, 2, 2, 3))
    assert optimum_ext.report(fast).fast_calls == 2 and not optimum_ext.report(fast).obstacle


@pytest.mark.on("gaudi-eager")
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in CAUSAL])
def test_a_compiled_vae(name, device):
    import simcard

    fast, stock = pair(VAES[name](), device)
    for chunks, compilations in ((3, 6), (5, 0)):
        with simcard.counting() as counts:
            assert_decodes_as_stock(fast, stock, random(1, 4, chunks, 2, 3))
            assert_encodes_as_stock(fast, stock, random(1, 3, 4 * chunks - 3, 8, 16))
        assert counts["compile"] == compilations and not optimum_ext.report(fast).slow_calls


@pytest.mark.on("gaudi-lazy")
def test_a_longer_video_compiles_no_more_and_a_second_one_nothing():
    import simcard

    fast, stock = pair(VAES["wan"](), "hpu")
    runs = []
    for chunks in (3, 4, 9, 9):
        with simcard.counting() as counts:
            assert_decodes_as_stock(fast, stock, random(1, 4, chunks, 2, 3))
            assert_encodes_as_stock(fast, stock, random(1, 3, 4 * chunks - 3, 8, 16))
        runs.append((counts["capture"], counts["graphs"]))
    assert runs[2:] == [(0, 2), (0, 0)]  # the two 1x1 convolutions outside the halves take all latents at once


def test_a_caller_of_the_decoder_keeps_its_own_caches(device):
    """Two streams are decoded in turn, with a whole video between their chunks."""
    fast, stock = pair(VAES["wan"](), device)
    streams, frames = random(2, 1, 4, 4, 2, 3), {}
    for vae in (fast, stock):
        caches = [[None] * 40, [None] * 40]
        for index in range(4):
            for stream, cache in zip(streams, caches, strict=True):
                chunk = stream[:, :, index : index + 1].to(vae.device)
                frames.setdefault(vae, []).append(vae.decoder(chunk, cache, [0], index == 0).cpu())
            vae.decode(streams[0].to(vae.device) * 2)
    assert error(*(torch.cat(own, 2) for own in frames.values())) < 1e-5 and not optimum_ext.report(fast).slow_calls


def test_gradients_pass_through_a_decode(device):
    latents, gradients = random(1, 4, 3, 2, 3), []
    for vae in pair(VAES["wan"](), device):
        with torch.enable_grad():
            own = latents.to(vae.device, copy=True).requires_grad_()
            vae.decode(own).sample.square().sum().backward()
        gradients.append(own.grad)
    assert error(*gradients) < 1e-4


def test_a_hook_on_the_decoder_sees_frames_on_the_device(device):
    fast, stock = pair(VAES["wan"](), device)
    seen = []
    fast.decoder.register_forward_hook(lambda module, inputs, frames: seen.append(frames.device))
    assert_decodes_as_stock(fast, stock, random(1, 4, 3, 2, 3))
    assert seen == [fast.device] * 3


@pytest.mark.oldest
@pytest.mark.parametrize("name", VAES)
def test_tiles_keep_their_graphs(name, device):
    fast, stock = pair(VAES[name](), device)
    if not can_tile(stock):
        pytest.skip("this diffusers cannot tile it")
    tile(fast, stock)
    built = []
    for columns in (1, 2):
        size = (8, 6 * columns + 4) if name == "image" else (3, 3, 3 * columns + 2)
        assert_decodes_as_stock(fast, stock, random(1, 4, *size))
        built.append(optimum_ext.report(fast).graphs_built)
    report = optimum_ext.report(fast)
    assert built[0] == built[1] <= 6 and bool(report.replays) == (device != "cpu") and not report.slow_calls
    assert_encodes_as_stock(fast, stock, random(1, 3, 16, 20) if name == "image" else random(1, 3, 5, 8, 40))


@pytest.mark.on("gaudi-lazy")
def test_old_sizes_give_up_their_caches():
    fast, stock = pair(VAES["wan"](), "hpu", max_graphs=3)
    held = []
    for size in ((2, 4), (4, 2), (2, 4)):
        assert_decodes_as_stock(fast, stock, random(1, 4, 3, *size))
        held.append(torch.hpu.memory_allocated())
    assert len(set(held)) == 1 and optimum_ext.report(fast).graphs_live == 3


@pytest.mark.on("gaudi-lazy", "gaudi-eager")
def test_the_devices_memory_does_not_follow_a_videos_length(target):
    stock = checkpoints.wan(vae=samples.video_vae(**LEVELS, latents_mean=[0.0] * 4, latents_std=[1.0] * 4))
    fast = optimized(stock, "hpu", graphs="auto" if target == "gaudi-lazy" else "off")
    peaks = []

    def start_measuring(*_):
        torch.hpu.reset_peak_memory_stats()
        peaks.append(-torch.hpu.memory_allocated())
        return {}

    for frames in (9, 9, 81):
        options = {"num_frames": frames, "num_inference_steps": 1, "guidance_scale": 1.0, "output_type": "np"}
        video = draw(fast, **options, callback_on_step_end=start_measuring)
        peaks[-1] += torch.hpu.max_memory_allocated()
        assert error(video, draw(stock, **options)) < 1e-4
    latents = 4 * 21 * 4 * 4 * 4  # bytes, of which the pipeline and the VAE each make a copy
    assert peaks[2] - peaks[1] <= 2 * latents < video.nbytes / 20
    assert fast("a", height=32, width=32, **{**options, "output_type": "pt"}).frames.device.type == "hpu"


@pytest.mark.on("gaudi-lazy")
@pytest.mark.parametrize("name", ["wan", "image"])
def test_a_decode_is_tiled_only_if_nothing_else_fits(name):
    import simcard

    fast, stock = pair(VAES[name](), "hpu")
    tile(fast, stock)
    for vae in (fast, stock):
        vae.disable_tiling()
    latents = random(2, 4, 20, 20) if name == "image" else random(2, 4, 3, 6, 9)
    plain, _ = pair(stock, "hpu", graphs="off")
    torch.hpu.reset_peak_memory_stats()
    plain.decode(latents.to("hpu"))
    needed = torch.hpu.max_memory_allocated() - torch.hpu.memory_allocated()

    with simcard.free_memory(int(0.8 * needed)), pytest.warns(UserWarning, match="one image or video at a time"):
        assert_decodes_as_stock(fast, stock, latents)
    stock.enable_tiling()
    with simcard.free_memory(int(0.3 * needed)), pytest.warns(UserWarning, match="runs in tiles"):
        assert_decodes_as_stock(fast, stock, latents)
    with simcard.free_memory(needed // 50), pytest.raises(RuntimeError, match="Allocation failed"):
        fast.decode(latents.to("hpu"))
    stock.disable_tiling()
    assert_decodes_as_stock(fast, stock, latents)
    assert not fast.use_tiling and not fast.use_slicing and optimum_ext.report(fast).graphs_live


@pytest.mark.on("gaudi-lazy")
def test_saved_graphs_with_and_without_the_vaes(tmp_path, monkeypatch):
    """Earlier releases saved none for it."""
    from optimum_ext.runtime.saved_graphs import manifest

    monkeypatch.setenv("PT_HPU_RECIPE_CACHE_CONFIG", f"{tmp_path / 'recipes'},false,8192")
    stock, folder = checkpoints.wan(), tmp_path / "graphs"
    options = {"num_frames": 9, "num_inference_steps": 1}
    first = optimized(stock, "hpu")
    expected = draw(first, **options)
    optimum_ext.save_graphs(first, folder)
    for left_to_build in (0, 3):
        fast = optimized(stock, "hpu")
        optimum_ext.load_graphs(fast, folder)
        built = optimum_ext.report(fast).graphs_built
        assert error(draw(fast, **options), expected) < 1e-6
        assert optimum_ext.report(fast).graphs_built == built + left_to_build
        _, (entry,) = manifest.read(folder)
        entry["parts"] = {name: part for name, part in entry["parts"].items() if not name.startswith("vae")}
        manifest.write(folder, [entry])
