"""`text_to_video_generation.py` and `image_to_video_generation.py`, against stock pipelines."""

import json

import checkpoints
import diffusers as D
import imageio
import numpy as np
import peft
import pytest
import torch
from PIL import Image

from optimum_ext.cli import main
from optimum_ext.io.images import SAMPLE_IMAGE
from optimum_ext.loading import pipelines

SIZE = {"height": 32, "width": 48, "num_frames": 5, "num_inference_steps": 3, "guidance_scale": 4}
FLAGS = [word for name, value in SIZE.items() for word in (f"--{name}", str(value))]


def run(command, folder, output, *flags):
    return main([command, *map(str, ["--model_name_or_path", folder, "--video_save_dir", output, *FLAGS, *flags])])


def assert_as_stock(output, stem, pipe, seed, **options):
    generator = torch.Generator().manual_seed(seed)
    expected = np.array(pipe(**SIZE, **options, generator=generator, output_type="pil").frames[0], int)
    frames = np.array([Image.open(path) for path in sorted(output.glob(f"{stem}_frame_*.png"))], int)
    assert frames.shape == expected.shape and np.abs(frames - expected).max() <= 1
    with imageio.get_reader(output / f"{stem}.mp4") as reader:
        played = np.array(list(reader.iter_data()), int)
    assert played.shape == expected.shape and np.abs((played - expected) @ [0.3, 0.59, 0.11]).mean() < 6  # it is lossy


@pytest.mark.on("cpu", "gaudi-lazy")
def test_videos_from_texts(pipeline_folder, tmp_path):
    flags = ["--prompts", "a cat", "two dogs", "--batch_size", 2, "--pipeline_type", "wan", "--dtype", "fp32"]
    assert run("text-to-video", pipeline_folder("wan_two_experts"), tmp_path, *flags, "--save_frames_as_images") == 0
    assert json.loads((tmp_path / "results.json").read_text())["videos"] == ["wan_video_1.mp4", "wan_video_2.mp4"]
    assert_as_stock(tmp_path, "wan_video_2", checkpoints.wan_two_experts(), 43, prompt="two dogs")


@pytest.mark.on("cpu", "gaudi-lazy")
@pytest.mark.parametrize("family", ["wan_from_image", "wan_5b"])
def test_videos_from_images(family, pipeline_folder, tmp_path):
    flags = ["--prompts", "a cat", "--image_path", SAMPLE_IMAGE, "--save_frames_as_images"]
    assert run("image-to-video", pipeline_folder(family), tmp_path, *flags) == 0
    stock = D.WanImageToVideoPipeline.from_pretrained(pipeline_folder(family))
    assert_as_stock(tmp_path, "gen_video_00", stock, 42, prompt="a cat", image=Image.open(SAMPLE_IMAGE))


@pytest.mark.oldest
@pytest.mark.parametrize("given", [["--lora_id"], ["--lora_id_2"], ["--lora_id", "--lora_id_2"]])
def test_a_lora_reaches_the_transformers_that_are_named(given, pipeline_folder, tmp_path, capsys):
    trained, stock, lora = checkpoints.wan(), checkpoints.wan_two_experts(), tmp_path / "lora"
    trained.transformer.add_adapter(
        peft.LoraConfig(r=2, lora_alpha=2, target_modules=["to_v"], init_lora_weights=False)
    )
    trained.save_lora_weights(lora, peft.get_peft_model_state_dict(trained.transformer))
    flags = ["--prompts", "a", "--save_frames_as_images", *(word for flag in given for word in (flag, lora))]
    assert run("text-to-video", pipeline_folder("wan_two_experts"), tmp_path, *flags) == 0
    printed = capsys.readouterr().out
    for flag, noise in {"--lora_id": "high", "--lora_id_2": "low"}.items():
        assert f"for {noise} noise: {lora if flag in given else 'none'}" in printed
        if flag in given:
            stock.load_lora_weights(lora, adapter_name=noise, load_into_transformer_2=noise == "low")
    assert_as_stock(tmp_path, "wan_video_1", stock, 42, prompt="a")


def test_a_video_has_its_first_frames_shape_unless_a_size_is_given(pipeline_folder, tmp_path, monkeypatch):
    sizes, call = [], pipelines.call

    def at_a_small_size(pipe, width, height, **rest):
        sizes.append((width, height))
        return call(pipe, width=16, height=16, **rest)

    monkeypatch.setattr(pipelines, "call", at_a_small_size)
    frames = [tmp_path / "tall.png", tmp_path / "wide.png"]
    Image.new("RGB", (90, 160)).save(frames[0]), Image.new("RGB", (160, 90)).save(frames[1])
    words = ["--model_name_or_path", pipeline_folder("wan_5b"), "--video_save_dir", tmp_path, "--image_path", *frames]
    words += ["--prompts", "a", "--num_frames", 1, "--num_inference_steps", 1]
    assert main(["image-to-video", *map(str, words)]) == 0
    assert sizes == [(576, 1024), (1024, 576)]


def test_a_gif_and_the_earlier_video(pipeline_folder, tmp_path):
    for flags in ([], ["--gif"]):
        assert run("text-to-video", pipeline_folder("wan"), tmp_path, "--prompts", "a", *flags) == 0
    assert Image.open(tmp_path / "wan_video_1.gif").n_frames == 5 and (tmp_path / "earlier-1/wan_video_1.mp4").exists()


@pytest.mark.parametrize(
    ("command", "family", "flags", "cause"),
    [
        ("text-to-video", "sd", [], "is for text-to-image"),
        ("text-to-video", "wan_from_image", [], "is for image-to-video"),
        ("text-to-video", "wan", ["--pipeline_type", "cogvideox"], "cogvideox is not supported"),
        ("text-to-video", "wan", ["--lora_id_2", "a/b"], "no second transformer"),
        ("image-to-video", "wan", ["--image_path", SAMPLE_IMAGE], "is for text-to-video"),
        ("image-to-video", "wan_5b", ["--image_path", "absent.png"], "Cannot read the image"),
    ],
)
def test_what_does_not_fit_is_named(command, family, flags, cause, pipeline_folder, tmp_path, capsys):
    assert run(command, pipeline_folder(family), tmp_path, "--prompts", "a", *flags) == 1
    assert cause in capsys.readouterr().err
