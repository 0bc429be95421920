"""Makes `version_1/`: a small file of every format. Run it in a checkout of d7277d9, with that commit's `tests/`:

PT_HPU_LAZY_MODE=1 PYTHONPATH=.:tests:tests/card/common:tests/card/gaudi python make_version_1.py FOLDER
"""

import argparse
import dataclasses
import importlib
import importlib.metadata
import inspect
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

ROWS = [{"id": "a", "prompt": "Name a colour."}, {"image": "/missing/cat.jpg", "max_new_tokens": 2}]
JOB = ["--model_name_or_path", "HuggingFaceTB/SmolVLM-256M-Instruct", "--max_new_tokens", "3", "--device", "cpu"]
JOB += ["--input_file", "rows.jsonl", "--output_file", "answers.jsonl"]
CLIP = ["--model_name_or_path", "clip", "--image_path", "images", "--labels", "cat", "dog", "--device", "cpu"]
CLIP += ["--output_file", "embeddings.safetensors"]
ANSWER = ["--model_name_or_path", "llava", "--max_new_tokens", "4", "--output_dir", "answer", "--device", "cpu"]
DRAW = ["--model_name_or_path", "sdxl", "--num_inference_steps", "2", "--image_save_dir", "drawn", "--device", "cpu"]
TRAIN = ["lora-sdxl", "--pretrained_model_name_or_path", "sdxl", "--instance_data_dir", "images", "--device", "cpu"]
TRAIN += ["--instance_prompt", "a cat", "--resolution", "16", "--train_batch_size", "1", "--rank", "1", "--seed", "0"]
TRAIN += ["--lora_layers", "mid_block.attentions.0.transformer_blocks.0.attn2.to_v", "--report_to", "none"]
TRAIN += ["--checkpointing_steps", "2", "--max_train_steps", "3", "--learning_rate", "0.1", "--output_dir", "trained"]


def flags_of(parser, command):
    """Each flag's default, choices and number of values, by command."""
    found = {command: {}}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, own in action.choices.items():
                found |= flags_of(own, f"{command} {name}")
        elif action.dest != "help":
            for flag in action.option_strings or [action.dest]:
                found[command][flag] = [action.default, action.nargs, list(action.choices or [])]
    return found


def interface():
    import optimum_ext
    from optimum_ext import cli, reporting

    calls = {name: getattr(optimum_ext, name) for name in optimum_ext.__all__ if name.islower()}
    flags = {}
    for command in cli.COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"optimum_ext.cli.{command.replace('-', '_')}").add_arguments(parser)
        flags |= flags_of(parser, command)
    return {
        "calls": {
            name: {one.name: [one.kind.name, repr(one.default)] for one in inspect.signature(call).parameters.values()}
            for name, call in calls.items()
        },
        "report": [field.name for field in dataclasses.fields(reporting.Report)],
        "flags": flags,
    }


def libraries():
    return {name: importlib.metadata.version(name) for name in ("torch", "transformers", "diffusers")}


def main(folder):
    import checkpoints
    import habana_frameworks.torch  # noqa: F401
    from helpers import draw, optimized

    import optimum_ext
    from optimum_ext import cli, images, samples

    os.chdir(tempfile.mkdtemp())
    checkpoints.llava_next("llava")
    checkpoints.clip("clip")
    checkpoints.sdxl().save_pretrained("sdxl")
    Path("images").mkdir()
    shutil.copy(images.SAMPLE, "images")
    Path("rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))
    for words in (["image-to-text", *JOB], ["image-to-text", *ANSWER], ["clip", *CLIP], ["text-to-image", *DRAW]):
        assert cli.main(words) == 0
    assert cli.main(["train", *TRAIN]) == 0

    stock = samples.vlm("llava_next")
    inputs = samples.vlm_inputs(stock, [(5, [(17, 45)]), (9, [(33, 32)])])
    measuring = optimized(stock, "hpu", quant_config="maxabs_measure")
    measuring.generate(**inputs, max_new_tokens=6)
    optimum_ext.finish_measurement(measuring)

    runs = {
        "llava": (stock, lambda model: model.generate(**inputs, max_new_tokens=6)),
        "clip": (samples.clip().vision_model, lambda model: model(inputs["pixel_values"][:, 0])),
        "sd": (checkpoints.sd(), draw),
    }
    for name, (model, run) in runs.items():
        os.environ["PT_HPU_RECIPE_CACHE_CONFIG"] = f"recipes-{name},false,1024"
        fast = optimized(model, "hpu")
        run(fast)
        optimum_ext.save_graphs(fast, f"graphs/{name}")

    for name in ("answer", "trained", "graphs", "drawn"):
        shutil.copytree(name, folder / name)
    shutil.copytree("hqt_output", folder / "fp8")
    for name in ("rows.jsonl", "answers.jsonl", "embeddings.safetensors"):
        shutil.copy(name, folder)
    (folder / "interface.json").write_text(json.dumps({**interface(), "libraries": libraries()}))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
