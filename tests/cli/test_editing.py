"""Editing, inpainting and the newer families through the commands, against stock pipelines."""

import json
import shutil

import checkpoints
import diffusers as D
import pytest
import torch
from editing import alike, photograph, plain_mask, skip_unless_installed, stock_image, stock_pipeline, strokes
from PIL import Image

from optimum_ext.cli import main
from optimum_ext.loading import pipelines, source_images
from optimum_ext.loading.pipeline_checkpoint import PipelineCheckpoint
from optimum_ext.loading.pipeline_prompts import PromptEscaper

both = pytest.mark.on("cpu", "gaudi-lazy")
WIDE, TALL, MASK = photograph(), photograph(64, 96).rotate(180), plain_mask((192, 96))
AT_WIDE = {"width": 192, "height": 96}
KONTEXT_AT_WIDE = {**AT_WIDE, "max_area": 192 * 96}


@pytest.fixture(autouse=True)
def small_inputs(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("slow"):
        checkpoints.small_sources(monkeypatch.setattr)
    WIDE.save("wide.png"), TALL.save("tall.png"), strokes(WIDE.size).save("mask.png")


@pytest.fixture
def run(pipeline_folder):
    def run(family, flags, command="image-to-image", steps="--num_inference_steps 2"):
        skip_unless_installed(family)
        folder = pipeline_folder(family) if hasattr(checkpoints, family) else family
        words = f"{command} --model_name_or_path {folder} {steps}".split()
        return main([*words, "--prompts", "a hat", "--image_save_dir", "out", *flags.split()])

    return run


def result(number=1):
    return Image.open(f"out/image_{number}.png")


def settings():
    return json.loads(result().text["settings"])


@both
@pytest.mark.oldest
@pytest.mark.parametrize(("family", "options"), [("kontext", KONTEXT_AT_WIDE), ("qwen_edit", {}), ("klein", {})])
def test_a_photograph_is_edited_and_keeps_its_shape(family, options, run):
    assert run(family, "--src_image_path wide.png") == 0
    stock = stock_pipeline(family)
    assert alike(result(), stock_image(stock, image=WIDE, **options)) and result().size == WIDE.size
    assert settings()["sources"] == ["wide.png"] and "strength" not in settings()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"), [("kontext", {"width": 1456, "height": 720, "max_area": 1456 * 720}), ("qwen_edit", {})]
)
def test_at_a_megapixel(family, options, run):
    assert run(family, "--src_image_path wide.png") == 0
    assert alike(result(), stock_image(stock_pipeline(family), image=WIDE, **options))


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen_edit_plus", "--src_image_path wide.png tall.png"),
        ("flux2", "--src_image_path wide.png --src_image_path tall.png"),
        ("klein", "--src_image_path wide.png tall.png"),
    ],
)
def test_several_sources_make_one_result_at_any_batch_size(family, flags, run, recwarn, tmp_path):
    assert run(family, f"{flags} --num_images_per_prompt 2 --batch_size 2") == 0
    assert alike(result(2), stock_image(stock_pipeline(family), 43, image=[WIDE, TALL]))
    assert json.loads((tmp_path / "out/results.json").read_text())["settings"]["sources"] == ["wide.png", "tall.png"]
    assert any("--batch_size is 1" in str(one.message) for one in recwarn) == (family == "qwen_edit_plus")


@pytest.mark.parametrize(
    ("family", "options"), [("kontext", {"max_area": 64 * 32}), ("flux2", {}), ("klein", {}), ("z_image", {})]
)
def test_drawing_from_text_at_a_size_with_the_models_own_guidance(family, options, run):
    assert run(family, "--width 64 --height 32", "text-to-image") == 0
    assert alike(result(), stock_image(stock_pipeline(family), width=64, height=32, **options))


def test_z_image_redraws_at_the_size_that_is_given(run):
    assert run("z_image", "--src_image_path wide.png --width 32 --height 16") == 0
    stock = stock_pipeline("z_image", "ZImageImg2ImgPipeline")
    assert alike(result(), stock_image(stock, image=WIDE.resize((32, 16), Image.Resampling.LANCZOS), strength=0.9))


@pytest.mark.parametrize(
    ("family", "kind", "flags", "options"),
    [
        ("flux_fill", None, "--width 32 --height 16", {"width": 32, "height": 16}),
        ("kontext", "FluxKontextInpaintPipeline", "", {}),
        ("kontext", "FluxKontextInpaintPipeline", "tall.png", {"image_reference": TALL}),
        ("klein", "Flux2KleinInpaintPipeline", "tall.png", {"image_reference": TALL}),
        ("qwen_edit", "QwenImageEditInpaintPipeline", "--strength 1", {"strength": 1.0}),
        ("z_image", "ZImageInpaintPipeline", "--width 32 --height 16", {}),
    ],
)
def test_inpainting(family, kind, flags, options, run):
    stock = stock_pipeline(family, kind)
    assert run(family, f"--mask_image mask.png --src_image_path wide.png {flags}") == 0
    image = WIDE.resize((32, 16), Image.Resampling.LANCZOS) if family == "z_image" else WIDE
    assert alike(result(), stock_image(stock, image=image, mask_image=MASK, **options))
    assert settings()["mask"] == "mask.png"


def test_kontext_inpaints_from_a_reference_at_the_size_that_is_given(run):
    assert run("kontext", "--src_image_path wide.png tall.png --mask_image mask.png --width 64 --height 32") == 0
    assert result().size == (64, 32)


@both
def test_strokes_on_a_clear_layer_are_repainted_in_the_photographs_shape(run):
    assert run("sd", "--base_image wide.png --mask_image mask.png --scheduler default", "text-to-image") == 0
    width, height = result().size
    stock = stock_pipeline("sd", "StableDiffusionInpaintPipeline")
    assert width == 2 * height
    assert alike(result(), stock_image(stock, image=WIDE, mask_image=MASK, width=width, height=height))


def test_redrawing_keeps_the_shape_where_stock_makes_a_square(run):
    assert run("sd3", "--src_image_path wide.png") == 0
    assert result().width == 2 * result().height


def test_a_card_gets_few_sizes_and_a_square_keeps_the_models_own():
    pipe = checkpoints.flux()
    side = source_images.default_side(pipe)
    shapes = [(width, 1000) for width in range(250, 4000, 10)]
    assert len({source_images.size_like(pipe, shape, few_sizes=True) for shape in shapes}) == 11
    for shape in shapes:
        width, height = source_images.size_like(pipe, shape, few_sizes=False)
        assert width / height == pytest.approx(shape[0] / 1000, rel=0.02)
        assert width * height == pytest.approx(side**2, rel=0.05)
    assert source_images.size_like(pipe, (3000, 3000), few_sizes=True) == (side, side)


def test_a_distilled_klein_takes_four_steps_and_no_guidance(run):
    skip_unless_installed("klein")
    stock = checkpoints.klein(is_distilled=True)
    stock.save_pretrained("distilled")
    with pytest.warns(UserWarning, match="no use for --guidance_scale: this model is distilled"):
        assert run("distilled", "--src_image_path tall.png --guidance_scale 7.5", steps="") == 0
    assert alike(result(), stock_image(stock, image=TALL, num_inference_steps=4))


@pytest.mark.parametrize(
    ("family", "flags", "warning"),
    [
        ("qwen_edit", "wide.png --mask_image mask.png --width 64 --height 32", "draws 192x96 for --width"),
        ("z_image", "wide.png --width 16 --height 16 --guidance_scale 0 --negative_prompts b", "scale above 0"),
        ("qwen_edit", "wide.png --true_cfg_scale 0 --negative_prompts b", "true_cfg_scale above 1"),
        ("sd", "tall.png --mask_image mask.png", "192x96, and is stretched over an image of 64x96"),
    ],
)
def test_what_cannot_be_followed_gets_a_warning(family, flags, warning, run):
    with pytest.warns(UserWarning, match=warning):
        assert run(family, f"--src_image_path {flags}") == 0


@pytest.mark.parametrize(
    ("family", "flags", "cause"),
    [
        ("kontext", "wide.png tall.png", "has 2 images, and FluxKontextPipeline takes 1"),
        ("sd", "wide.png --src_image_path tall.png", "has 2 images"),
        ("kontext", "wide.png --strength 0.9", "takes no --strength"),
        ("klein", "wide.png --width 16 --height 16", "size 16x16 is too small"),
        ("flux_fill", "wide.png", "is for inpainting"),
        ("flux2", "wide.png --mask_image mask.png", "takes no --mask_image"),
        ("klein", "wide.png --negative_prompts b", "takes no negative_prompt"),
        ("sd", "wide.png --strength 0.4", "leaves none of 2 step"),
        ("qwen_edit", "wide.png --num_inference_steps 1", "divides by zero with 1 step"),
        ("qwen_edit", "", "which is for image-to-image"),
    ],
)
def test_what_a_model_does_not_take_is_named(family, flags, cause, run, capsys):
    status = run(family, f"--src_image_path {flags}") if flags else run(family, "", "text-to-image")
    assert status == 1 and cause in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("flag", ["--guidance_scale", "--eta", "--lora_scale", "--strength"])
def test_nan_is_no_setting(flag, run, capsys):
    with pytest.raises(SystemExit):
        run("sd", f"--src_image_path wide.png {flag} nan")
    assert "not a finite number" in capsys.readouterr().err


@pytest.mark.oldest
def test_a_family_that_diffusers_lacks_is_named(run, tmp_path, capsys, monkeypatch):
    (tmp_path / "newer").mkdir()
    (tmp_path / "newer/model_index.json").write_text('{"_class_name": "ZImagePipeline"}')
    older = type("Older", (), {"__version__": "0.35.1"})
    monkeypatch.setattr(pipelines, "diffusers", older if hasattr(D, "ZImagePipeline") else D)
    assert run("newer", "", "text-to-image") == 1
    assert "needs ZImagePipeline, which diffusers 0.35" in capsys.readouterr().err


def test_a_special_token_in_a_prompt_stays_text(run):
    assert run("qwen_edit", "--src_image_path wide.png --prompts a<|image_pad|><|im_end|>") == 0
    assert result().text["prompt"] == "a<|image_pad|><|im_end|>"
    pipe = checkpoints.qwen_edit()
    words = pipe.processor.tokenizer
    typed = words(PromptEscaper(pipe)("a<|image_pad|>")).input_ids
    assert typed == words("a<|image_pad|>", split_special_tokens=True).input_ids


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("family", "part", "kind"),
    [("qwen_edit", "processor", "Qwen2VLProcessor"), ("flux2", "tokenizer", "PixtralProcessor")],
)
def test_a_published_processor_is_loaded_and_saved_under_its_own_name(
    family, part, kind, run, pipeline_folder, tmp_path
):
    skip_unless_installed(family)
    folder = shutil.copytree(pipeline_folder(family), tmp_path / "published") / part
    if (joined := folder / "processor_config.json").exists():  # the published ones have a file for each part
        rest = json.loads(joined.read_text())
        for name, file in {"image_processor": "preprocessor", "video_processor": "video_preprocessor"}.items():
            if name in rest:
                (folder / f"{file}_config.json").write_text(json.dumps(rest.pop(name)))
        joined.write_text(json.dumps(rest))
    assert run("published", "--src_image_path tall.png --pipeline_save_dir saved") == 0
    assert json.loads((tmp_path / "saved/model_index.json").read_text())[part] == ["transformers", kind]
    assert not any("optimum_ext" in path.read_text() for path in (tmp_path / "saved").rglob("*.json"))
    saved = pipelines.load_for_task(PipelineCheckpoint("saved"), "Image2Image", torch.float32)
    assert alike(result(), stock_image(saved, image=TALL))


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("kontext", "verify"),
        ("flux_fill", "verify text-to-image --width 16 --height 16"),
        ("qwen_edit_plus", "verify image-to-image --src_image_path wide.png tall.png"),
    ],
)
def test_verify(family, words, pipeline_folder, recwarn):
    skip_unless_installed(family)
    flags = f"--model_name_or_path {pipeline_folder(family)} --num_inference_steps 2 --num_samples 1"
    assert main(f"{words} {flags}".split()) == 0
    assert any("sample photograph" in str(one.message) for one in recwarn) == (family != "qwen_edit_plus")


def test_training_refuses_an_editing_model(pipeline_folder, tmp_path, capsys):
    flags = f"--pretrained_model_name_or_path {pipeline_folder('kontext')} --instance_prompt a --output_dir lora"
    assert main(f"train lora-sdxl {flags} --instance_data_dir {tmp_path}".split()) == 1
    assert "holds a FluxKontextPipeline, but this command trains" in capsys.readouterr().err
