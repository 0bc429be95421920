"""A release that the fast path does not recognise gets stock's result and one warning."""

import __future__

import copy
import inspect
import textwrap
import warnings

import checkpoints
import diffusers as D
import pytest
import torch
import transformers as T
from families import ABSENT, FAMILIES, prompts
from helpers import assert_logits_as_stock, draw, optimized
from transformers.models.gemma3 import modeling_gemma3
from transformers.models.llama import modeling_llama
from transformers.models.qwen2_vl import modeling_qwen2_vl

import optimum_ext
from optimum_ext import OptimumExtError, models, self_check
from optimum_ext.testing import samples
from optimum_ext.testing.cases import CASES
from optimum_ext.testing.samples import error

pytestmark = pytest.mark.on("cpu", "gaudi-lazy")
LOGITS = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    """The self-check is on, and what it finds is forgotten afterwards."""
    monkeypatch.setenv(self_check.SWITCH, "1")
    monkeypatch.setattr(self_check, "_checked", {})
    monkeypatch.setattr(models, "UNRECOGNISED", {})
    rules = dict(models.RULES.by_class)
    yield
    models.RULES.by_class.update(rules)


@pytest.fixture
def fake_release(monkeypatch):
    """Edit the source of a library's method, so that it still counts as that library's own code."""

    def edit(owner, name, old, new):
        function = inspect.unwrap(getattr(owner, name))
        source = textwrap.dedent(inspect.getsource(function))
        assert old in source
        source = source.replace("@auto_docstring\n", "").replace(old, new)
        source = source.replace("super()", f"super({owner.__name__}, self)")
        defined = {}
        exec(compile(source, "release", "exec", __future__.annotations.compiler_flag), function.__globals__, defined)
        defined[name].__qualname__ = function.__qualname__
        monkeypatch.setattr(owner, name, defined[name])

    return edit


@pytest.fixture
def our_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(one.message) for one in caught if str(one.message).startswith("optimum_ext")]


def assert_one_warning(found, text):
    assert len(found) == 1 and text in found[0] and f"transformers {T.__version__}" in found[0], found


@pytest.mark.versions
@pytest.mark.on("cpu")
def test_the_installed_libraries_pass():
    self_check.run(None)
    absent = [name for family in ABSENT for name in CASES[family].classes]
    assert not [reason for name, reason in models.UNRECOGNISED.items() if name not in absent]
    assert all(self_check._checked[case] for case in CASES.values() if case.is_installed)


@pytest.mark.on("cpu")
def test_every_class_of_a_family_has_a_case():
    parts = ("decoders", "visions", "towers", "denoisers", "text_encoders")
    classes = {name for family in models.FAMILIES for part in parts for name in getattr(family, part)}
    assert classes == {name for case in CASES.values() for name in case.classes}


def test_it_leaves_the_users_settings_alone_and_does_not_mind_them(device, our_warnings):
    stock = samples.gemma3()
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        self_check.run(stock)
    assert torch.get_rng_state().equal(state) and self_check._checked[CASES["gemma3"]]
    assert_logits_as_stock(optimized(stock, device), stock, prompts("gemma3", stock, [(5, [(16, 16)])]))
    assert not our_warnings()


def rename_the_towers_rotary_module(edit):
    tower = modeling_qwen2_vl.Qwen2VisionTransformerPretrainedModel
    edit(tower, "__init__", "self.rotary_emb =", "self.rope =")
    edit(tower, "forward", "self.rotary_emb(", "self.rope(")


def make_images_causal(edit):
    edit(modeling_gemma3.Gemma3Model, "forward", "if token_type_ids is not None:", "if False:")


def scale_the_attention(edit):
    edit(modeling_llama.LlamaAttention, "forward", "scaling=self.scaling", "scaling=self.scaling * 2")


@pytest.mark.parametrize(
    "family, change, warning",
    [
        ("qwen2_vl", rename_the_towers_rotary_module, "Qwen2VLModel failed the self-check"),
        ("gemma3", make_images_causal, "values differ from stock's"),
        ("llava", scale_the_attention, "LlamaAttention failed the self-check"),
    ],
)
def test_generate_takes_the_stock_loop(family, change, warning, device, fake_release, our_warnings):
    change(fake_release)
    stock = FAMILIES[family].build()
    fast, inputs = optimized(stock, device), prompts(family, stock, [(5, [(16, 16)])])
    expected = torch.stack(stock.generate(**inputs, **LOGITS).logits)
    for _ in range(2):
        assert error(torch.stack(fast.generate(**inputs, **LOGITS).logits), expected) < 1e-5
    assert_one_warning(our_warnings(), warning)
    report = optimum_ext.report(fast)
    assert warning in report.obstacle and sum(report.slow_calls.values()) == 2 and not report.fast_calls


@pytest.mark.parametrize("how", ["one model", "all models"])
def test_patch_leaves_a_changed_layer_and_patches_the_others(how, device, fake_release, our_warnings, monkeypatch):
    monkeypatch.setattr(self_check, "CASES", {name: CASES[name] for name in ("clip", "llama")})
    scale_the_attention(fake_release)
    stock, inputs, pick = FAMILIES["llava"].case()
    try:
        model = optimum_ext.patch(copy.deepcopy(stock) if how == "one model" else None) or FAMILIES["llava"].build()
        moved = {name: value.to(device) for name, value in inputs.items()}
        assert error(pick(model.to(device)(**moved)), pick(stock(**inputs))) < 1e-5
        assert optimum_ext.report(model).patched.keys() == {"CLIPAttention", "LlamaRMSNorm"}
    finally:
        optimum_ext.unpatch()
    assert_one_warning(our_warnings(), "LlamaAttention failed the self-check")


def test_fp8_is_refused_for_a_changed_layer(device, fake_release):
    scale_the_attention(fake_release)
    with pytest.raises(OptimumExtError, match="Cannot use FP8 .* LlamaAttention failed the self-check"):
        optimized(samples.decoder("llama"), device, quant_config="maxabs_measure")


def test_a_denoiser_runs_as_in_stock(device, fake_release, our_warnings):
    fake_release(D.FluxTransformer2DModel, "forward", "self.pos_embed(ids)", "self.pos_embed(ids * 2)")
    stock = checkpoints.flux()
    fast = optimized(stock, device)
    assert error(draw(fast), draw(stock)) < 1e-4
    assert_one_warning(our_warnings(), "FluxTransformer2DModel failed the self-check")
    report = optimum_ext.report(fast)
    assert "self-check" in report.obstacle and sum(report.slow_calls.values()) == 4


def test_a_tower_runs_as_in_stock(device, fake_release, our_warnings):
    fake_release(T.Siglip2VisionModel, "forward", "self.post_layernorm(", "2 * self.post_layernorm(")
    stock, inputs, pick = FAMILIES["siglip2"].case()
    fast = optimized(stock, device)
    assert error(pick(fast(**inputs)), pick(stock(**inputs))) < 1e-5
    assert_one_warning(our_warnings(), "failed the self-check")
    assert "self-check" in optimum_ext.report(fast).obstacle


@pytest.mark.on("cpu")
def test_without_it_a_changed_release_goes_unnoticed(fake_release, monkeypatch):
    monkeypatch.setenv(self_check.SWITCH, "0")
    make_images_causal(fake_release)
    stock = samples.gemma3()
    inputs = prompts("gemma3", stock, [(5, [(16, 16)])])
    ours, expected = (model.generate(**inputs, **LOGITS).logits[0] for model in (optimized(stock, "cpu"), stock))
    assert error(ours, expected) > 1e-3
