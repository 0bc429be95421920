"""Folders of saved graphs from both releases load, and leave nothing to build.

The CPU's folder is stored without its compiled package, which is large, and which no later release opens.
"""

import json
import shutil
import warnings
from pathlib import Path

import make_saved_graphs as made
import pytest
from targets import needs

import optimum_ext
from optimum_ext.testing.samples import error

HERE = Path(__file__).parent
FOLDERS = [
    *(
        pytest.param(HERE / "version_1" / "graphs" / name, marks=pytest.mark.on("gaudi-lazy"), id=f"1-{name}")
        for name in ("clip", "llava", "sd")
    ),
    *(
        pytest.param(
            HERE / "saved_graphs_2" / target / name,
            marks=[pytest.mark.on(target), needs("g++")],
            id=f"2-{target}-{name}",
        )
        for target, names in made.SAVED.items()
        for name in names
    ),
]


def warnings_of_loading(model, folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimum_ext.load_graphs(model, folder)
    return [str(warning.message) for warning in caught if "optimum_ext:" in str(warning.message)]


def assert_runs_as_stock_and_builds_nothing(run, fast, stock, apart_from=0):
    before = optimum_ext.report(fast)
    assert error(run(fast), run(stock)) < 1e-4
    after = optimum_ext.report(fast)
    assert after.graphs_built == before.graphs_built + apart_from
    assert after.replays > before.replays and not after.slow_calls


@pytest.mark.parametrize("stored", FOLDERS)
def test_a_released_folder_is_rebuilt_with_one_warning_and_then_saves_as_today(stored, target, tmp_path, monkeypatch):
    monkeypatch.setenv("PT_HPU_RECIPE_CACHE_CONFIG", f"{tmp_path}/recipes,false,1024")
    build, run = made.CASES[stored.name]
    stock, folder = build(), shutil.copytree(stored, tmp_path / "saved")
    fast = made.optimized_for(target, stock)
    (message,) = warnings_of_loading(fast, folder)
    assert "optimum-ext version was 0.1.0" in message and "first use" not in message
    vae_graphs = 1 if stored.name == "qwen_image" else 0  # its VAE had none to save
    assert_runs_as_stock_and_builds_nothing(run, fast, stock, apart_from=vae_graphs)

    optimum_ext.save_graphs(fast, folder)
    assert json.loads((folder / "manifest.json").read_text())["format_version"] == 3
    again = made.optimized_for(target, stock)
    assert not warnings_of_loading(again, folder)
    assert_runs_as_stock_and_builds_nothing(run, again, stock)


@pytest.mark.on("gaudi-lazy")
def test_a_released_folder_of_another_model_is_refused():
    fast = made.optimized_for("gaudi-lazy", made.CASES["llama"][0]())
    with pytest.raises(optimum_ext.OptimumExtError, match="architecture was"):
        optimum_ext.load_graphs(fast, HERE / "saved_graphs_2" / "gaudi-lazy" / "llava")
