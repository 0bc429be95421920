"""The docs' Python examples run as written, and their links lead somewhere."""

import re
import shutil
import textwrap

import checkpoints
import pytest
from targets import ROOT

import optimum_ext
from optimum_ext.io.images import SAMPLE_IMAGE

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return [textwrap.dedent(block) for block in re.findall(r"```python\n(.*?) *```", page.read_text(), re.DOTALL)]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A folder with a model's name takes its place, so small models stand in for the published ones."""
    folder = tmp_path_factory.mktemp("hub")
    checkpoints.llava_next(folder / "HuggingFaceTB/SmolVLM-256M-Instruct")
    checkpoints.llava_next(folder / "llava-hf/llava-v1.6-mistral-7b-hf")
    checkpoints.clip(folder / "openai/clip-vit-large-patch14-336")
    checkpoints.sd().save_pretrained(folder / "CompVis/stable-diffusion-v1-4")
    shutil.copy(SAMPLE_IMAGE, folder)
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, hub, monkeypatch):
    monkeypatch.chdir(hub)
    names = {}
    for block in examples(page):
        exec(block, names)
    if "RULES" in names:
        assert_the_rule_fits_vit(names["RULES"], monkeypatch)
    else:
        assert optimum_ext.report(names["model"]).patched


def assert_the_rule_fits_vit(rules, monkeypatch):
    import torch
    from transformers import ViTConfig, ViTModel

    from optimum_ext import patches
    from optimum_ext.doctor import samples

    monkeypatch.setattr(patches, "_RULES", rules)
    model, pixels = samples.randomized(ViTModel(ViTConfig(**samples.VISION))), torch.randn(2, 3, 16, 16)
    expected = model(pixels).last_hidden_state
    assert samples.error(optimum_ext.patch(model)(pixels).last_hidden_state, expected) < 1e-5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / name).read_text(), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], (name, anchor)
