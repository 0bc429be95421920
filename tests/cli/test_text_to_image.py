"""`text_to_image_generation.py`, against stock pipelines."""

import json

import checkpoints
import diffusers as D
import numpy as np
import pytest
import torch
from PIL import Image
from targets import ROOT, spawn

from optimum_ext.cli import main
from optimum_ext.io.images import SAMPLE_IMAGE

SCRIPT = ROOT / "examples" / "stable-diffusion" / "text_to_image_generation.py"
both = pytest.mark.on("cpu", "gaudi-lazy")


def command(folder, output, *flags):
    return [*map(str, ["--model_name_or_path", folder, "--image_save_dir", output, "--num_inference_steps", 3, *flags])]


def drawn(folder, output, *flags):
    assert main(["text-to-image", *command(folder, output, *flags)]) == 0
    return [Image.open(output / name) for name in json.loads((output / "results.json").read_text())["images"]]


def stock_image(pipe, seed, scheduler="DDIMScheduler", **options):
    if scheduler:
        pipe.scheduler = getattr(D, scheduler).from_config(pipe.scheduler.config, timestep_spacing="linspace")
    generator = torch.Generator().manual_seed(seed)
    return pipe(**{"num_inference_steps": 3, "guidance_scale": 7.5, "generator": generator, **options}).images[0]


def alike(one, other):
    return one.size == other.size and np.abs(np.asarray(one, int) - np.asarray(other, int)).max() <= 1


@both
@pytest.mark.parametrize("family", ["sd", "sdxl", "sana", "flux"])
def test_each_family_equals_stock(family, pipeline_folder, tmp_path, monkeypatch):
    # Sana draws at the nearest of its trained sizes, which start at 1024 pixels.
    monkeypatch.setattr("diffusers.pipelines.sana.pipeline_sana.ASPECT_RATIO_1024_BIN", {"1.0": [32.0, 32.0]})
    prompt = "it's a café, $5"
    (image,) = drawn(pipeline_folder(family), tmp_path, "--prompts", prompt, "--height", 32, "--width", 32)
    scheduler = "DDIMScheduler" if family.startswith("sd") else None
    assert alike(image, stock_image(getattr(checkpoints, family)(), 42, scheduler, prompt=prompt, height=32, width=32))
    assert (image.text["prompt"], image.text["seed"]) == (prompt, "42")
    assert json.loads(image.text["settings"])["num_inference_steps"] == 3


@both
def test_image_k_is_the_same_at_any_batch_size(pipeline_folder, tmp_path):
    (tmp_path / "prompts.txt").write_bytes("a\r\n\r\nb c \r\nd\r\n".encode("utf-8-sig"))
    flags = [
        "--prompts_file",
        tmp_path / "prompts.txt",
        "--negative_prompts",
        "x",
        "y",
        "z",
        "--num_images_per_prompt",
        2,
    ]
    flags += ["--scheduler", "euler_ancestral_discrete", "--seed", 7]
    expected = [
        stock_image(
            checkpoints.sd(), 7 + k, "EulerAncestralDiscreteScheduler", prompt=text, negative_prompt="xyz"[k // 2]
        )
        for k, text in enumerate(["a", "a", "b c", "b c", "d", "d"])
    ]
    graphs = set()
    for size in (1, 4, 8):
        ours = drawn(pipeline_folder("sd"), tmp_path / str(size), *flags, "--batch_size", size)
        assert len(ours) == 6 and all(map(alike, ours, expected))
        graphs.add(json.loads((tmp_path / str(size) / "results.json").read_text())["graphs_built"])
    assert len({image.tobytes() for image in ours}) == 6 and len(graphs) == 1


@pytest.mark.parametrize("task", ["Img2Img", "Inpaint", "ControlNet"])
def test_input_images_with_a_partial_batch(task, pipeline_folder, tmp_path):
    import cv2

    image, mask = Image.open(SAMPLE_IMAGE).resize((16, 16)), Image.linear_gradient("L").resize((16, 16))
    image.save(tmp_path / "in.png"), mask.save(tmp_path / "mask.png")
    parts, options, flags = checkpoints.sd().components, {"image": image}, ["--base_image", tmp_path / "in.png"]
    if task == "Inpaint":
        options["mask_image"], flags = mask, [*flags, "--mask_image", tmp_path / "mask.png"]
    if task == "ControlNet":
        parts["controlnet"] = checkpoints.controlnet(parts["unet"])
        parts["controlnet"].save_pretrained(tmp_path / "control")
        options["image"] = Image.fromarray(cv2.Canny(np.asarray(image), 100, 200)).convert("RGB")
        flags = ["--control_image", tmp_path / "in.png", "--controlnet_model_name_or_path", tmp_path / "control"]
    ours = drawn(
        pipeline_folder("sd"), tmp_path, *flags, "--prompts", "a", "--num_images_per_prompt", 3, "--batch_size", 2
    )
    stock = getattr(D, f"StableDiffusion{task}Pipeline")(**parts)
    assert [alike(image, stock_image(stock, 42 + k, prompt="a", **options)) for k, image in enumerate(ours)] == [
        True
    ] * 3


def test_a_lora_at_its_scale_and_the_saved_pipeline(pipeline_folder, tmp_path):
    lora, stock = checkpoints.lora(tmp_path / "lora", 2, 0), checkpoints.sd()
    flags = ["--lora_id", lora, "--lora_scale", 0.5, "--pipeline_save_dir", tmp_path / "saved", "--profiling_steps", 1]
    (image,) = drawn(pipeline_folder("sd"), tmp_path, "--prompts", "a", *flags, "--optimize", "--use_cpu_rng")
    assert not alike(image, stock_image(stock, 42, prompt="a"))
    stock.load_lora_weights(lora)
    assert alike(image, stock_image(stock, 42, prompt="a", cross_attention_kwargs={"scale": 0.5}))
    assert alike(image, stock_image(D.DiffusionPipeline.from_pretrained(tmp_path / "saved"), 42, prompt="a"))
    assert list(tmp_path.glob("*.trace.json"))


def test_an_interrupted_run_keeps_its_images(pipeline_folder, tmp_path, monkeypatch):
    from optimum_ext.tasks.diffusion import job

    real = job._generate

    def interrupted(pipe, rows, *rest):
        if rows[0]["prompt"] == "c":
            raise KeyboardInterrupt
        return real(pipe, rows, *rest)

    monkeypatch.setattr(job, "_generate", interrupted)
    assert main(["text-to-image", *command(pipeline_folder("sd"), tmp_path, "--prompts", "a", "b", "c")]) == 130
    assert sorted(path.name for path in tmp_path.iterdir()) == ["image_1.png", "image_2.png"]


@pytest.mark.slow
def test_two_ranks_share_one_unet(pipeline_folder, tmp_path):
    printed = spawn(2, SCRIPT, *command(pipeline_folder("sdxl"), tmp_path, "--prompts", "a")).stdout
    assert printed.count("ranks:         2") == 1
    assert alike(Image.open(tmp_path / "image_1.png"), stock_image(checkpoints.sdxl(), 42, prompt="a"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--height", "13", "--width", "16"], "divisible by 8"),
        (["--prompts", "a", "b", "c", "--negative_prompts", "x", "y"], "2 texts for 3 prompts"),
        (["--prompts_2", "a"], "takes no prompt_2"),
        (["--scheduler", "flow_match_euler_discrete"], "does not suit"),
        (["--lora_id", "./absent"], "Cannot load the LoRA"),
        (["--prompts_file", "absent.txt"], "No such file"),
        (["--quant_mode", "quantize-mixed"], "quantize-mixed is not supported"),
    ],
)
def test_bad_input_gets_one_line(flags, cause, pipeline_folder, tmp_path, capsys):
    assert main(["text-to-image", *command(pipeline_folder("sd"), tmp_path, *flags)]) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("flag", ["--ldm3d", "--use_compel", "--prompts_3", "--use_distributed_cfg"])
def test_flags_of_other_families_are_refused_by_name(flag, capsys):
    with pytest.raises(SystemExit):
        main(["text-to-image", flag])
    assert f"{flag} is not supported" in capsys.readouterr().err


def test_earlier_images_are_set_aside_and_blanked_ones_are_marked(pipeline_folder, tmp_path, capsys, monkeypatch):
    first = [image.copy() for image in drawn(pipeline_folder("sd"), tmp_path, "--prompts", "a", "b", "c")]
    (tmp_path / "notes.txt").write_text("mine")
    flagging = lambda self, image, *_: (image, [False, True])  # noqa: E731
    monkeypatch.setattr(D.StableDiffusionPipeline, "run_safety_checker", flagging)
    with pytest.warns(UserWarning, match="blanked 1 image"):
        drawn(pipeline_folder("sd"), tmp_path, "--prompts", "d", "e", "--batch_size", 2)
    assert json.loads((tmp_path / "results.json").read_text())["blanked"] == ["image_2.png"]
    assert f"Moved 4 earlier result(s) to {tmp_path / 'earlier-1'}" in capsys.readouterr().out
    assert all(alike(image, Image.open(tmp_path / f"earlier-1/image_{n}.png")) for n, image in enumerate(first, 1))
    assert (tmp_path / "notes.txt").exists() and not (tmp_path / "image_3.png").exists()
