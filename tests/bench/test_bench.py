"""`bench` measures and refuses. No test looks at a time."""

import json

import checkpoints
import pytest
import torch

from optimum_ext import OptimumExtError
from optimum_ext.bench import harness
from optimum_ext.cli import main

SETUP = harness.Setup({"device": "cpu", "dtype": torch.float32})


def workload(results, order):
    def build(side):
        return lambda: order.append(side) or harness.Sample(results[side], {"row": 1 if side == "ours" else 3})

    return harness.Workload(build, {"row": 4})


def test_sides_alternate_and_a_missed_target_is_named():
    order = []
    rows = harness.measure("work", workload({"ours": torch.ones(2), "stock": torch.ones(2)}, order), SETUP)
    assert order == ["ours", "stock"] * 4 and "| 3.00 | 4, missed |" in harness.table(rows)


@pytest.mark.parametrize("dtype", [torch.float32, torch.long])
def test_a_wrong_result_is_not_timed(dtype):
    results = {"ours": torch.tensor([1, 2], dtype=dtype), "stock": torch.tensor([1, 3], dtype=dtype)}
    with pytest.raises(OptimumExtError, match="differs from stock"):
        harness.measure("work", workload(results, []), SETUP)


def test_the_users_own_model(llava_folder, tmp_path):
    flags = ["--model_name_or_path", str(llava_folder), "--repeats", "1", "--json", str(tmp_path / "out.json")]
    assert main(["bench", "answer", *flags]) == 0
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [(row["limit"], row["difference"]) for row in rows] == [("arithmetic", 0), ("bandwidth", 0)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["answer-bf16", "follow-up", "many", "clip", "sd15", "train"])
def test_each_workload_runs(name, llava_folder, pipeline_folder, tmp_path, capsys):
    family = {"sd15": "sd", "train": "sdxl"}.get(name)
    folder = pipeline_folder(family) if family else checkpoints.clip(tmp_path) if name == "clip" else llava_folder
    assert main(["bench", name, "--model_name_or_path", str(folder), "--repeats", "1"]) == 0
    assert f"| {name}: " in capsys.readouterr().out
