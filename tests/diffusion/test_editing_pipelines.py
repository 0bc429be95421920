"""The pipelines that edit images, with Flux 2 and Z-Image: stock's images, from graphs that replay."""

import diffusers as D
import edits
import peft
import pytest
import torch
from edits import MASK, OPTIONS, OTHER, PHOTO, SIZE
from helpers import assert_draws_as_stock, draw, optimized
from targets import GRAPHS, KERNELS

import optimum_ext
from optimum_ext.testing import samples
from optimum_ext.testing.samples import error

pytestmark = pytest.mark.on("cpu", *GRAPHS)


def each(*names):
    return pytest.mark.parametrize("name", [name for name in names or OPTIONS if name in OPTIONS])


@pytest.fixture(autouse=True)
def small_sources():
    with edits.small_sources():
        yield


def pair(name, device, **options):
    stock = edits.build(name)
    return optimized(stock, device, **options), stock


@pytest.mark.on(*KERNELS)
@pytest.mark.versions
@each()
def test_each_gives_stocks_image(name, device, fused_calls):
    fast, stock = pair(name, device)
    options = {**OPTIONS[name], "num_inference_steps": 2}
    image = assert_draws_as_stock(fast, stock, **options)
    assert fused_calls and optimum_ext.report(fast.transformer).fast_calls and not optimum_ext.report(fast).slow_calls
    encoder = fast.text_encoder_2 if name in ("kontext", "flux_fill") else fast.text_encoder
    assert optimum_ext.report(encoder).fast_calls
    changed = {"image": PHOTO.rotate(180)} if "image" in options else {"prompt": "a dog"}
    assert error(draw(stock, **options | changed), image) > 1e-3


@pytest.mark.on("gaudi-eager")
@each("qwen_edit_plus", "klein", "z_image")
def test_a_second_image_compiles_nothing(name):
    import simcard

    fast, stock = pair(name, "hpu")
    options = {**OPTIONS[name], "num_inference_steps": 2}
    assert_draws_as_stock(fast, stock, **options)
    with simcard.counting() as counts:
        assert_draws_as_stock(fast, stock, **options, prompt="two large dogs")
    assert not counts["compile"] and optimum_ext.report(fast).replays and not optimum_ext.report(fast).slow_calls


@pytest.mark.on("gaudi-lazy")
@each()
def test_neither_steps_nor_prompts_add_graphs_or_reads(name):
    import simcard

    fast, _ = pair(name, "hpu")
    draw(fast, **OPTIONS[name], num_inference_steps=3)
    runs = []
    for steps, prompt in ((3, "a dog"), (6, "two large dogs")):
        with simcard.counting() as counts:
            draw(fast, **OPTIONS[name], num_inference_steps=steps, prompt=prompt)
        runs.append(counts)
    assert runs[0]["reads"] == runs[1]["reads"] and runs[1]["replay"] > runs[0]["replay"]
    assert not runs[0]["graphs"] and not any(counts["capture"] or counts["dynamic"] for counts in runs)


@each("z_image")
def test_z_image_with_prompts_of_any_length_in_one_batch(name, device):
    fast, stock = pair(name, device)
    for prompts in (["a", "b" * 23], ["a" * 24, "c" * 150, "d"]):  # with the template, 23 letters fill 32 tokens
        assert_draws_as_stock(fast, stock, prompt=prompts, num_inference_steps=2, height=12, width=20)
    assert_draws_as_stock(fast, stock, guidance_scale=0.0, num_images_per_prompt=2)
    assert_draws_as_stock(fast, stock, cfg_truncation=0.2, cfg_normalization=True)
    assert not optimum_ext.report(fast).slow_calls


@each("qwen_edit")
def test_qwen_edits_a_batch(name, device):
    options = {"prompt": ["a cat", "two large dogs"], "image": [PHOTO, PHOTO.rotate(180)], "num_inference_steps": 2}
    fast, stock = pair(name, device)
    assert_draws_as_stock(fast, stock, **OPTIONS[name] | options, negative_prompt=["x", "yy"])
    assert not optimum_ext.report(fast).slow_calls


RELATIVES = {
    "FluxKontextInpaintPipeline": ("kontext", {**edits.KONTEXT, "mask_image": MASK}),
    "QwenImageEditInpaintPipeline": ("qwen_edit", {"image": PHOTO, "mask_image": MASK, **SIZE}),
    "Flux2KleinInpaintPipeline": ("klein", {"image": PHOTO, "mask_image": MASK, "image_reference": OTHER, **SIZE}),
    "ZImageImg2ImgPipeline": ("z_image", {"image": PHOTO.resize((16, 16))}),
    "ZImageInpaintPipeline": ("z_image", {"image": PHOTO.resize((16, 16)), "mask_image": MASK}),
}


@pytest.mark.parametrize("class_name", [name for name in RELATIVES if name in dir(D)])
def test_the_other_pipelines_of_these_families(class_name, device):
    name, options = RELATIVES[class_name]
    stock = getattr(D, class_name)(**edits.build(name).components)
    fast = optimized(stock, device)
    assert_draws_as_stock(fast, stock, **options, num_inference_steps=3, strength=0.8)
    assert not optimum_ext.report(fast).slow_calls


@each("klein", "z_image")
def test_a_lora_takes_effect_at_any_scale(name, device):
    fast, stock = pair(name, device)
    options = {**OPTIONS[name], "num_inference_steps": 2}
    results = [draw(stock, **options)]
    for pipe in (fast, stock):
        pipe.transformer.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v", "to_qkv_mlp_proj"]))
        for number, (path, weight) in enumerate(sorted(pipe.transformer.named_parameters())):
            if "lora_" in path:
                weight.data.copy_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(number)) / 4)
    keyword = "joint_attention_kwargs" if name == "z_image" else "attention_kwargs"
    results += [assert_draws_as_stock(fast, stock, **options, **{keyword: {"scale": scale}}) for scale in (1.0, 0.4)]
    assert min(error(results[0], results[1]), error(results[1], results[2])) > 1e-4


@pytest.mark.on("gaudi-lazy")
@each("qwen_edit_plus", "klein", "z_image")
def test_saved_graphs_leave_nothing_to_capture(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PT_HPU_RECIPE_CACHE_CONFIG", f"{tmp_path / 'recipes'},false,8192")
    (first, stock), (second, _) = pair(name, "hpu"), pair(name, "hpu")
    options = {**OPTIONS[name], "num_inference_steps": 2}
    draw(first, **options)
    optimum_ext.save_graphs(first, tmp_path / "graphs")
    optimum_ext.load_graphs(second, tmp_path / "graphs")
    built = optimum_ext.report(second).graphs_built
    assert_draws_as_stock(second, stock, **options)
    assert optimum_ext.report(second).graphs_built == built > 0


@each("klein", "z_image")
def test_a_prompt_encoder_is_a_whole_model_outside_its_pipeline(name, device):
    fast, stock = pair(name, device)
    token_ids = torch.randint(3, samples.IMAGE_TOKEN, (1, 7))
    with torch.no_grad():
        assert error(fast.text_encoder(token_ids)[0], stock.text_encoder(token_ids)[0]) < 1e-4
