"""Patched models against stock in fp32 on the CPU: values and gradients."""

import copy
import platform
import runpy

import pytest
import torch
import transformers
from families import FAMILIES, TEXT_MASK, decoder_case, denoiser_case, dual_encoder_case, text_inputs, unet_inputs
from targets import KERNELS, needs

import optimum_ext
from optimum_ext import backends
from optimum_ext.backends.native import ops
from optimum_ext.graphs.trees import map_tensors, moved
from optimum_ext.testing import samples
from optimum_ext.testing.samples import error

pytestmark = pytest.mark.on(*KERNELS)


CASES = {
    **{name: family.case for name, family in FAMILIES.items()},
    "clip-unpadded": lambda: dual_encoder_case(samples.clip(), "none"),
    "clip-left": lambda: dual_encoder_case(samples.clip(), "left"),
    "llama-unpadded": lambda: decoder_case(samples.decoder("llama"), "none"),
    "mistral-window": lambda: decoder_case(samples.decoder("mistral", sliding_window=4), "right"),
    "vae": lambda: (samples.vae(), {"sample": torch.randn(2, 3, 8, 12)}, lambda out: out.sample.cpu()),
    "unet-masked": lambda: denoiser_case(samples.unet(), unet_inputs, encoder_attention_mask=TEXT_MASK),
}


def case(name):
    torch.manual_seed(0)
    return CASES[name]()


def run(model, inputs, pick, device="cpu", dtype=torch.float32):
    """The output, and the gradients of a random projection of it."""
    model = copy.deepcopy(model).to(device, dtype)
    if hasattr(model, "lm_head"):
        model.tie_weights()  # a move to the simulated card cuts the tie
    inputs = map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, inputs)
    output = pick(model(**moved(inputs, device))).float()
    (output * torch.randn(output.shape, generator=torch.Generator().manual_seed(2))).sum().backward()
    return output, torch.cat([p.grad.cpu().flatten() for p in model.parameters() if p.grad is not None])


def has_tiny_norms(name):
    """Over 5 to 8 values, whose gradients magnify rounding."""
    return name.startswith(("gemma4", "qwen3_5"))


@pytest.mark.parametrize("fused", [pytest.param(True, marks=pytest.mark.versions), False], ids=["fused", "plain"])
@pytest.mark.parametrize("name", CASES)
def test_fp32_values_and_gradients(name, fused, device, fused_calls):
    model, inputs, pick = case(name)
    # Stock's own fp32 gradients for Gemma 4 are up to 6e-5 from its fp64 ones, which is most of the allowance.
    expected = run(model, inputs, pick, dtype=torch.float64 if name == "gemma4" else torch.float32)
    optimum_ext.patch(model, use_flash_attention=fused, flash_attention_recompute=True)
    output_error, gradient_error = map(error, run(model, inputs, pick, device), expected)
    assert output_error < 1e-5 and gradient_error < (1e-4 if has_tiny_norms(name) else 1e-5)
    assert bool(fused_calls) == (fused and (name not in FAMILIES or FAMILIES[name].fuses))


@pytest.mark.parametrize("name", CASES)
def test_bf16_is_as_close_as_stock_bf16(name, device):
    if name == "siglip2" and device in ("hpu", "npu") and transformers.__version__.startswith("4."):
        pytest.skip("stock resizes the position table in bf16 on a card, and a simulated one has no such kernel")
    model, inputs, pick = case(name)
    for router in model.modules():  # rounding must not decide which experts a token gets
        if type(router).__name__.endswith("TopKRouter"):
            router.top_k = router.num_experts
    exact, stock = run(model, inputs, pick), run(model, inputs, pick, dtype=torch.bfloat16)
    for fused in (True, False):
        ours = run(optimum_ext.patch(model, use_flash_attention=fused), inputs, pick, device, torch.bfloat16)
        for part, allowance in enumerate((1.5, 3 if has_tiny_norms(name) else 1.5)):
            assert error(ours[part], exact[part]) <= allowance * error(stock[part], exact[part])


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("family", ["llama", "clip"])
def test_fully_masked_rows_are_as_in_stock(family, fused, device):
    model = samples.decoder("llama").model if family == "llama" else samples.clip().text_model
    inputs = text_inputs("left")
    inputs["attention_mask"][2] = 0
    expected = model(**inputs).last_hidden_state
    ours = optimum_ext.patch(model, use_flash_attention=fused).to(device)(**moved(inputs, device)).last_hidden_state
    real = inputs["attention_mask"].bool()
    assert ours.isfinite().all() and error(ours.cpu()[real], expected[real]) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("fused", [True, False])
def test_large_scores_in_half_precision(dtype, fused, device):
    from optimum_ext.layers.attention import attend

    torch.manual_seed(0)
    layer = optimum_ext.patch(samples.decoder("qwen2"), use_flash_attention=fused).model.layers[0].self_attn
    q, k, v = (200 + torch.randn(2, 1, 2, 6, 8)).to(dtype).unbind() + (torch.randn(1, 2, 6, 8).to(dtype),)
    mask = torch.ones(1, 1, 6, 6, dtype=torch.bool).tril(-1)  # the first row sees nothing
    expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask)
    ours, _ = attend(layer, *moved((q, k, v, mask), device))
    assert error(ours, expected.transpose(1, 2).flatten(2)) < 0.02


@pytest.mark.parametrize("row", [[True, False, True, False], [0, 0, -1e4, -1e4], [0, -0.5, 0, -0.5], [-torch.inf] * 4])
def test_each_kind_of_mask_means_what_it_does_to_torch(row, device):
    from optimum_ext.layers.attention import attend

    torch.manual_seed(0)
    layer = optimum_ext.patch(samples.decoder("llama")).model.layers[0].self_attn
    q, (k, v) = torch.randn(2, 3, 5, 8), torch.randn(2, 2, 3, 4, 8)
    mask = torch.tensor([row, [True] * 4 if row[0] is True else [0.0] * 4])[:, None, None]
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
    assert error(attend(layer, *moved((q, k, v, mask), device))[0], expected) < 1e-5


@pytest.mark.parametrize("loaded_as", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "clip", "siglip", "idefics3"])
@pytest.mark.versions
def test_output_attentions(family, loaded_as, device, fused_calls):
    def build(kernel):
        if family == "llama":
            model = samples.decoder(family)
        else:
            model = samples.vlm(family).model.vision_model if family == "idefics3" else samples.clip(family).text_model
        for module in model.modules():
            if hasattr(module, "config"):
                module.config._attn_implementation = kernel
        return model

    inputs = {"pixel_values": torch.randn(2, 3, 16, 16)} if family == "idefics3" else text_inputs("right")
    expected = build("eager")(**inputs, output_attentions=True).attentions
    if expected is None:
        pytest.skip("stock gives none in this release")
    model = optimum_ext.patch(build(loaded_as)).to(device)
    ours = model(**moved(inputs, device), output_attentions=True).attentions
    assert len(ours) == len(expected) > 0 and not fused_calls
    assert max(map(error, ours, expected)) < 1e-5
    assert model(**moved(inputs, device)).attentions is None and fused_calls


def keep_heads(attention, names, out, size, wanted):
    """Cut a layer down to some query heads (and the matching key heads), as a rank would hold it."""
    for name in names:
        linear = attention.get_submodule(name)
        total = linear.out_features // size
        rows = slice(int(wanted[0] * total) * size, int(wanted[1] * total) * size)
        linear.weight.data = linear.weight.data[rows]
        if linear.bias is not None:
            linear.bias.data = linear.bias.data[rows]
    linear = attention.get_submodule(out)
    columns = slice(int(wanted[0] * linear.in_features), int(wanted[1] * linear.in_features))
    linear.weight.data = linear.weight.data[:, columns].contiguous()
    linear.bias.data /= 2


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("family", ["clip", "siglip", "idefics3", "llama", "unet"])
def test_two_halves_of_the_heads_add_up_to_stock(family, fused, device):
    torch.manual_seed(0)
    names, out, extra = ("q_proj", "k_proj", "v_proj"), "out_proj", {}
    if family == "unet":
        model, names, out = samples.unet(attention_head_dim=4), ("to_q", "to_k", "to_v"), "to_out.0"
    elif family == "llama":
        model, out = samples.decoder(family), "o_proj"
        rotary = model.model.rotary_emb(torch.zeros(1), torch.arange(5)[None])
        extra = {"position_embeddings": rotary, "attention_mask": None}
    else:
        model = (samples.vlm(family).model if family == "idefics3" else samples.clip(family)).vision_model
    layer = next(module for module in model.modules() if hasattr(module, names[0]))
    width = layer.get_submodule(names[0]).in_features
    size, hidden = getattr(layer, "head_dim", width // 4), torch.randn(2, 5, width)
    first = lambda result: result[0] if isinstance(result, tuple) else result  # noqa: E731
    expected, total = first(layer(hidden, **extra)), 0
    for share in ((0, 0.5), (0.5, 1)):
        part = optimum_ext.patch(copy.deepcopy(layer), use_flash_attention=fused)
        keep_heads(part, names, out, size, share)
        total += first(part.to(device)(hidden.to(device), **moved(extra, device))).cpu()
    assert error(total, expected) < 1e-5


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.versions
def test_stock_generate_runs_on_a_patched_model(cache, device, fused_calls):
    model, inputs = samples.decoder("mistral", sliding_window=5 if cache is None else None), text_inputs("left")
    expected = model.generate(**inputs, max_new_tokens=8)
    optimum_ext.patch(model).to(device)
    ours = model.generate(**moved(inputs, device), max_new_tokens=8, cache_implementation=cache, disable_compile=True)
    assert ours.tolist() == expected.tolist() and fused_calls


@pytest.mark.on("gaudi-lazy")
@pytest.mark.parametrize("recompute", [True, False])
def test_gaudi_kernels_get_what_was_asked(recompute):
    import simcard

    model = samples.decoder("llama").to("hpu", torch.bfloat16)
    optimum_ext.patch(model, flash_attention_recompute=recompute, flash_attention_fast_softmax=True)
    ids = text_inputs("none")["input_ids"].to("hpu")
    with simcard.counting() as counts, torch.no_grad():
        model(ids)
    assert (counts["sdpa"], counts["rms_norm"], counts["rotary"]) == (2, 5, 4)
    assert simcard.last_call["sdpa"] == {
        "heads": (8, 2),
        "causal": True,
        "softmax_mode": "fast",
        "recompute": recompute,
    }
    model(ids)
    assert simcard.last_call["sdpa"]["softmax_mode"] == "none"


@pytest.mark.on("ascend")
def test_ascends_kernel_runs_in_its_causal_mode():
    import simcard

    with simcard.counting() as counts:
        optimum_ext.patch(samples.decoder("llama", head_dim=8)).to("npu")(text_inputs("none")["input_ids"].to("npu"))
    assert counts["npu_attention"] == 2 and simcard.last_call["npu_attention"] == {"sparse_mode": 2}


@pytest.mark.on("cpu")
def test_cudas_attention_gives_torchs_values():
    """Its choice of kernel needs a GPU, but the code around that choice runs anywhere."""
    from optimum_ext.backends.cuda import CudaKernels

    torch.manual_seed(0)
    k, v = torch.randn(2, 2, 2, 5, 8)
    for length in (1, 5):
        q, mask = torch.randn(2, 6, length, 8), torch.randn(2, 1, length, 5)
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=0.2, enable_gqa=True)
        assert error(CudaKernels().attention(q, k, v, mask, 0.0, False, 0.2), expected) < 1e-5


@pytest.mark.on("cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("outputs", [512, 515])
@pytest.mark.parametrize("front", [(), (0,), (1, 1), (8, 1), (2, 3), (3, 40), (3, 50)])
def test_each_of_the_cpus_products_gives_torchs_values(front, outputs, dtype):
    torch.manual_seed(0)
    hidden, bias = torch.randn(*front, 260).to(dtype)[..., ::2], torch.randn(outputs).to(dtype)
    for weight in (torch.randn(outputs, 130).to(dtype), torch.randn(130, outputs).to(dtype).T):
        expected = torch.nn.functional.linear(hidden.double(), weight.double(), bias.double())
        with torch.no_grad():
            result = backends.of(hidden.device).kernels.linear(hidden, weight, bias)
        assert result.is_contiguous() and result.dtype == dtype
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=1e-4 if dtype == torch.float32 else 0.3)


@pytest.mark.on("cpu")
@pytest.mark.parametrize(
    ("vendor", "vectors", "kernels"),
    [
        ("AuthenticAMD", "AVX512", {1: "native", 32: "native", 33: "onednn", 999: "onednn"}),
        ("AuthenticAMD", "AVX2", {1: "native", 32: "native", 33: "onednn", 128: "onednn", 129: "torch"}),
        ("GenuineIntel", "AVX512", {1: "native", 32: "native", 33: "onednn", 512: "onednn", 513: "torch"}),
        ("GenuineIntel", "AVX2", {1: "native", 32: "native", 33: "onednn", 128: "onednn", 129: "torch"}),
    ],
)
@pytest.mark.skipif(platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@needs("c++")
def test_an_optimized_cpu_model_picks_each_product_by_processor_and_rows(vendor, vectors, kernels, monkeypatch):
    """The kernels are loaded anew as on that processor, with the thresholds that they choose for it."""
    with monkeypatch.context() as patch:
        patch.setattr("optimum_ext.backends.procfs.proc_field", lambda *_: vendor)
        patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
        loaded = runpy.run_module("optimum_ext.backends.cpu_kernels")
    monkeypatch.setitem(vars(backends.of(torch.device("cpu"))), "kernels", loaded["CpuKernels"]())
    model = optimum_ext.optimize(samples.vlm(text={"hidden_size": 128, "intermediate_size": 512}), device="cpu")
    layer, called = model.get_decoder().layers[0].mlp.up_proj, []

    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if kernel := {"_linear_pointwise": "onednn", "linear": "torch"}.get(function.__name__):
                called.append(kernel)
            return function(*args, **(kwargs or {}))

    call = ops._call
    monkeypatch.setattr(ops, "_call", lambda *arguments: called.append("native") or call(*arguments))
    for rows in kernels:
        hidden = torch.randn(rows, 128)
        with torch.no_grad(), Noting():
            output = layer(hidden)
        torch.testing.assert_close(output, hidden @ layer.weight.T)
    assert called == list(kernels.values())


@pytest.mark.on("cuda")
def test_cuda_keeps_to_the_users_choice_of_kernels(device):
    model = optimum_ext.patch(samples.decoder("llama", head_dim=64)).to(device, torch.bfloat16)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), torch.profiler.profile() as profile:
        model(torch.arange(3, 40, device=device)[None])
    assert {event.name for event in profile.events() if "::_scaled_dot" in event.name} == {
        "aten::_scaled_dot_product_attention_math"
    }
