"""The checks that `doctor` runs: kernels and small models on the real device, against stock on the CPU."""

import copy
import functools
import importlib.util
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from .. import api, backends
from ..graphs.trees import moved
from ..layers.attention import attend
from ..parallel import world
from ..testing import samples
from ..testing.samples import error, experts

T = TypeVar("T")
_UNFUSED = "use_flash_attention=False (--no_flash_attention)"
_NOT_FLAT = "flat_attention=False (--no_flat_attention)"
_NO_GRAPHS = 'graphs="off" (--graphs off)'
# name: (query length, key heads, causal, mask)
_ATTENTION = {
    "plain": (24, 4, False, None),
    "causal": (24, 4, True, None),
    "grouped heads": (24, 2, True, None),
    "padding mask": (24, 2, False, torch.bool),
    "bias": (10, 4, False, torch.float32),
    "one token": (1, 2, False, torch.bool),
}


@dataclass
class Check:
    name: str
    run: Callable[[], float]  # returns the error
    tolerance: float
    remedy: str  # the option that avoids what is checked


def _with_gradients(
    function: Callable[..., Tensor], inputs: list[Tensor], device: torch.device | str, dtype: torch.dtype
) -> list[Tensor]:
    """Return the function's output, and then the gradient of each input."""
    leaves = [tensor.detach().to(device, dtype).requires_grad_() for tensor in inputs]
    output = function(*leaves)
    output.backward(torch.linspace(0, 100, output.numel()).sin().view(output.shape).to(device, output.dtype))
    return [output, *(torch.zeros(()) if leaf.grad is None else leaf.grad for leaf in leaves)]


def _compare(
    ours: Callable[..., Tensor],
    stock: Callable[..., Tensor],
    shapes: list[tuple[int, ...]],
    device: torch.device,
    dtype: torch.dtype,
) -> float:
    """Return the worst error among the output and the gradients, on random inputs of these shapes."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    return max(
        map(error, _with_gradients(ours, inputs, device, dtype), _with_gradients(stock, inputs, "cpu", torch.float32))
    )


def _attention(variant: str, device: torch.device, dtype: torch.dtype, head_size: int = 64, **options: bool) -> float:
    length, key_heads, causal, mask_dtype = _ATTENTION[variant]
    layer = api.patch(samples.decoder("llama"), **options).model.layers[0].self_attn
    mask = None
    if mask_dtype is not None:
        mask = (torch.arange(24) < torch.tensor([[24], [17]]))[:, None, None]
        if mask_dtype != torch.bool:
            mask = mask * -0.5

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if options.get("flash_attention_fast_softmax"):  # for inference only
            q, k, v = q.detach(), k.detach(), v.detach()
        return attend(layer, q, k, v, moved(mask, device), causal=causal)[0]

    def stock(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (
            F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True).transpose(1, 2).flatten(2)
        )

    shapes: list[tuple[int, ...]] = [
        (2, 4, length, head_size),
        (2, key_heads, 24, head_size),
        (2, key_heads, 24, head_size),
    ]
    if options.get("flash_attention_fast_softmax"):
        inputs = [
            torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)
            for seed, shape in enumerate(shapes)
        ]
        return error(ours(*moved(inputs, device)), stock(*(tensor.float() for tensor in inputs)))
    return _compare(ours, stock, shapes, device, dtype)


def _large_scores(device: torch.device) -> float:
    """Return the error of Qwen2's attention in bf16, on scores of about 2,048, where bf16 counts in sixteens."""
    layer = api.patch(samples.decoder("qwen2")).model.layers[0].self_attn
    q, k, v = torch.randn(3, 1, 2, 24, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    q[..., 0], k[..., 0] = 64, 256
    expected = F.scaled_dot_product_attention(q.float(), k.float(), v.float()).transpose(1, 2).flatten(2)
    return error(attend(layer, *moved((q, k, v), device))[0], expected)


def _norm(device: torch.device, dtype: torch.dtype) -> float:
    def stock(hidden: Tensor, weight: Tensor) -> Tensor:
        return hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + 1e-5) * weight

    ours = functools.partial(backends.of(device).kernels.rms_norm, eps=1e-5)
    return _compare(ours, stock, [(2, 9, 128), (128,)], device, dtype)


def _rotary(device: torch.device, dtype: torch.dtype) -> float:
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    angles = (torch.arange(18).view(2, 9, 1) * torch.logspace(0, -3, 32)).repeat(1, 1, 2)

    backend = backends.of(device)

    def ours(q: Tensor, k: Tensor) -> Tensor:
        tables = backend.kernels.rotary_tables(angles.cos().to(q), angles.sin().to(q))
        return torch.cat([backend.kernels.rotate(q, *tables), backend.kernels.rotate(k, *tables)], 1)

    def stock(q: Tensor, k: Tensor) -> Tensor:
        return torch.cat(apply_rotary_pos_emb(q, k, angles.cos(), angles.sin()), 1)

    return _compare(ours, stock, [(2, 4, 9, 64), (2, 2, 9, 64)], device, dtype)


def _optimized(stock: T, device: torch.device, **options: Any) -> T:
    """Return an optimized copy, by default in fp32."""
    return api.optimize(
        copy.deepcopy(stock), **{"device": device, "dtype": torch.float32, "quant_config": False, **options}
    )


@torch.no_grad()
def _replay(device: torch.device) -> float:
    """Return the worst error of replayed graphs. All outputs are kept, to catch a replay that overwrites one."""
    stock = samples.clip().vision_model
    ours = _optimized(stock, device)
    images = torch.randn(3, 2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    outputs = [ours(batch).pooler_output for batch in images]
    return max(error(output, stock(batch).pooler_output) for output, batch in zip(outputs, images, strict=True))


def _generation(device: torch.device, penalty: float = 1.0, **options: str | bool) -> float:
    """Return the fraction of generated tokens that differ from stock's."""
    stock = samples.vlm()
    ours = _optimized(stock, device, **options)
    mismatch_rates = []
    for seed in range(2):
        inputs = samples.vlm_inputs(stock, [(5, [(17, 45)]), (9, [(45, 17)])], seed)
        actual, expected = (
            model.generate(**inputs, max_new_tokens=12, min_new_tokens=12, repetition_penalty=penalty)[:, -12:]
            for model in (ours, stock)
        )
        mismatch_rates.append(float((actual != expected).float().mean()))
    return max(mismatch_rates)


def _sampling(device: torch.device) -> float:
    """Return the distance between 256 draws' frequencies and stock's probabilities. Chance alone gives about 0.07."""
    stock = samples.decoder("llama", vocab_size=300)
    ids = torch.arange(3, 9)[None]
    ours = _optimized(stock, device)
    distances = []
    for truncation in ({"top_k": 6}, {"top_k": 0, "top_p": 0.3}):
        options = {"do_sample": True, "temperature": 0.7, "max_new_tokens": 1, **truncation}
        scores = stock.generate(ids, **options, return_dict_in_generate=True, output_scores=True).scores[0][0]
        tokens = [ours.generate(ids, **options, num_return_sequences=16, seed=seed)[:, -1] for seed in range(16)]
        frequencies = torch.cat(tokens).bincount(minlength=300) / 256
        distances.append(float((frequencies - scores.softmax(0)).abs().sum() / 2))
    return max(distances)


def _logits(device: torch.device, lengths: list[int], **options: str) -> float:
    """Return the error of the logits in generation, for prompts of these lengths.

    The last shares a prefix with the first.
    """
    stock = samples.decoder("llama")
    inputs = samples.vlm_inputs(stock, [(length, []) for length in lengths])
    inputs["input_ids"][-1, : lengths[-1] // 2] = inputs["input_ids"][0, : lengths[-1] // 2]
    generate_options = {
        "max_new_tokens": 20,
        "min_new_tokens": 20,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    models = (_optimized(stock, device, **options), stock)
    return error(*(torch.stack(model.generate(**inputs, **generate_options).logits) for model in models))


def _forced_logits(model: transformers.PreTrainedModel, inputs: dict[str, Tensor]) -> Tensor:
    """Return the logits of a fixed answer, which no near tie can change."""
    settings = {
        "max_new_tokens": 4,
        "prefix_allowed_tokens_fn": lambda row, ids: [5 + len(ids) % 9],
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    return torch.stack(model.generate(**inputs, **settings).logits)


def _flat_attention(device: torch.device, dtype: torch.dtype, **options: bool) -> float:
    """Return the error of the logits of a fixed answer, for uneven rows that cross a block's edge and a window."""
    stock = samples.decoder("mistral", sliding_window=200, head_dim=64)
    inputs = samples.vlm_inputs(stock, [(length, []) for length in (254, 3, 126)])
    models = (_optimized(stock, device, dtype=dtype, **options), stock)
    return error(*(_forced_logits(model, inputs) for model in models))


def _experts(device: torch.device, dtype: torch.dtype) -> float:
    """Return the worst error of a layer's experts, in inference and in training. Gaudi takes them in two calls."""
    model = experts.mixtral(num_local_experts=72, num_hidden_layers=1).to(dtype)
    stock = copy.deepcopy(model).float().model.layers[0].mlp.experts
    ours = api.patch(model).model.layers[0].mlp.experts.to(device)
    generator = torch.Generator().manual_seed(0)
    expert_ids = torch.rand(24, 72, generator=generator).topk(4).indices
    shapes: list[tuple[int, ...]] = [(24, model.config.hidden_size), (24, 4)]
    hidden, weights = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)

    def run(layer: torch.nn.Module, hidden: Tensor, weights: Tensor) -> Tensor:
        return layer(hidden, expert_ids.to(hidden.device), weights)

    graphs = backends.of(device).graphs
    infer = graphs.compile(ours) if graphs.resolve_mode("auto") == "compile" else ours
    with torch.no_grad():
        inference = error(
            infer(*moved((hidden, expert_ids, weights), device)), run(stock, hidden.float(), weights.float())
        )
    return max(inference, _compare(functools.partial(run, ours), functools.partial(run, stock), shapes, device, dtype))


def _recurrent_state(device: torch.device) -> float:
    """Return the worst error of Qwen3.5's logits, from nothing and from a copy of its state, or 1 if none was used."""
    stock = samples.qwen3_5_text()
    ours, inputs = _optimized(stock, device), samples.vlm_inputs(stock, [(100, []), (7, [])])
    expected = _forced_logits(stock, inputs)
    worst = max(error(_forced_logits(ours, inputs), expected) for _ in range(2))
    return worst if api.report(ours).tokens_reused else 1.0


def _narrow_weights(device: torch.device) -> float:
    """Return the error of an fp32 model whose layers hold bf16 and fp16 values, or 1 if those were not copied."""
    stock = samples.decoder("llama")
    for layer, dtype in zip(stock.model.layers, (torch.bfloat16, torch.float16), strict=True):
        layer.to(dtype).float()
    ours, ids = _optimized(stock, device), torch.arange(3, 21).view(2, 9)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    logits = [torch.stack(model.generate(ids, **options).logits) for model in (ours, stock)]
    return error(*logits) if api.report(ours).narrow_weight_bytes else 1.0


@torch.no_grad()
def _convolution(device: torch.device) -> float:
    """Return the error of a 3x3 convolution that is large enough for the native kernel."""
    layer = samples.randomized(torch.nn.Conv2d(90, 100, 3, padding=1))
    images = torch.randn(2, 90, 21, 35, generator=torch.Generator().manual_seed(0))
    return error(backends.of(device).kernels.convolution(images, layer.weight, layer.bias, (1, 1)), layer(images))


def _drafts(device: torch.device) -> float:
    """Return the fraction of tokens that differ from stock's when a copy of the model drafts, or 1 if it did not."""
    stock = samples.decoder("llama")
    inputs = samples.vlm_inputs(stock, [(5, []), (9, [])])
    options = {"max_new_tokens": 24, "eos_token_id": None}
    ours = _optimized(stock, device)
    actual = ours.generate(**inputs, **options, assistant_model=copy.deepcopy(stock))
    if not api.report(ours).accepted_draft_tokens:
        return 1.0
    return float((actual != stock.generate(**inputs, **options))[:, -24:].float().mean())


def _has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "g++")) is not None


def _denoising(device: torch.device) -> float:
    stock = samples.stable_diffusion()
    stock.set_progress_bar_config(disable=True)
    options = {"num_inference_steps": 3, "guidance_scale": 2.0, "output_type": "pt"}
    pipes = (_optimized(stock, device), stock)
    return error(*(pipe("a cat", generator=torch.Generator().manual_seed(0), **options).images for pipe in pipes))


@torch.no_grad()
def _fp8(device: torch.device) -> float:
    stock = samples.vlm()
    inputs = samples.vlm_inputs(stock, [(9, [(17, 45)])])
    with tempfile.TemporaryDirectory() as scratch:
        folder = world.gather(scratch)[0]  # all ranks measure into rank 0's
        path = Path(scratch, "config.json")
        for mode in ("MEASURE", "QUANTIZE"):
            path.write_text(json.dumps({"mode": mode, "dump_stats_path": f"{folder}/measure"}))
            ours = _optimized(stock, device, dtype=torch.bfloat16, quant_config=path)
            ours.generate(**inputs, max_new_tokens=4)
            if mode == "MEASURE":
                api.finish_measurement(ours)
        world.barrier()
    return error(ours(**moved(inputs, device)).logits, stock(**inputs).logits)


def all_checks(device: torch.device) -> Iterator[Check]:
    """Yield the checks that apply to a device.

    A card's tolerances follow its vendor's own tests, which are looser in fp32 than a CPU's.
    """
    fp32_tolerance = 2e-3 if backends.of(device).device.is_accelerator else 1e-4
    for dtype, tolerance in ((torch.float32, fp32_tolerance), (torch.bfloat16, 3e-2)):
        dtype_name = "fp32" if dtype == torch.float32 else "bf16"
        for variant in _ATTENTION:
            yield Check(
                f"attention, {variant}, {dtype_name}",
                functools.partial(_attention, variant, device, dtype),
                tolerance,
                _UNFUSED,
            )
        recomputing = functools.partial(_attention, "padding mask", device, dtype, flash_attention_recompute=True)
        yield Check(f"attention, recompute, {dtype_name}", recomputing, tolerance, "flash_attention_recompute=False")
        unfused = functools.partial(_attention, "padding mask", device, dtype, use_flash_attention=False)
        yield Check(f"attention, unfused, {dtype_name}", unfused, tolerance, "use_flash_attention=True")
        flat = functools.partial(_flat_attention, device, dtype)
        yield Check(f"flat attention, {dtype_name}", flat, 2 * tolerance, _NOT_FLAT)
        yield Check(f"RMS norm, {dtype_name}", functools.partial(_norm, device, dtype), tolerance, _UNFUSED)
        yield Check(f"rotary embedding, {dtype_name}", functools.partial(_rotary, device, dtype), tolerance, _UNFUSED)
        if not transformers.__version__.startswith("4."):
            yield Check(f"experts, {dtype_name}", functools.partial(_experts, device, dtype), tolerance, _UNFUSED)
    fast = functools.partial(_attention, "causal", device, torch.bfloat16, flash_attention_fast_softmax=True)
    yield Check("attention, fast softmax, bf16", fast, 0.1, "flash_attention_fast_softmax=False")
    wide = functools.partial(_attention, "plain", device, torch.bfloat16, head_size=512)  # as in a VAE
    yield Check("attention, head size 512, bf16", wide, 3e-2, _UNFUSED)
    yield Check("attention, fp32 softmax, bf16", functools.partial(_large_scores, device), 3e-2, _UNFUSED)
    graphs_or_kernels = f"{_NO_GRAPHS}, or {_UNFUSED} if a kernel failed above"
    yield Check("graph replay", functools.partial(_replay, device), fp32_tolerance, graphs_or_kernels)
    yield Check("generation", functools.partial(_generation, device), 0, graphs_or_kernels)
    yield Check("repetition penalty", functools.partial(_generation, device, 1.7), 0, "repetition_penalty=1.0")
    yield Check("sampling", functools.partial(_sampling, device), 0.2, "do_sample=False")
    if not backends.of(device).device.is_accelerator and backends.of(device).kernels.why_not_native() is None:
        remedy = f"narrow_weights=False (--no_narrow_weights), or {_NOT_FLAT}"
        yield Check(
            "native kernels, 16-bit weights", functools.partial(_narrow_weights, device), fp32_tolerance, remedy
        )
        convolution = functools.partial(_convolution, device)
        yield Check("native convolution", convolution, fp32_tolerance, "CXX=false, which turns the native kernels off")
    if "qwen3_5_text" in transformers.CONFIG_MAPPING:
        yield Check("recurrent state", functools.partial(_recurrent_state, device), fp32_tolerance, _NO_GRAPHS)
    yield Check("drafts", functools.partial(_drafts, device), 0, "no prompt_lookup_num_tokens or assistant_model")
    # A shared prefix that ends inside a block.
    yield Check("block pool", functools.partial(_logits, device, [150, 40, 150]), fp32_tolerance, graphs_or_kernels)
    graphs = backends.of(device).graphs
    if graphs.resolve_mode("auto") == "compile" or (graphs.saves == "packages" and _has_compiler()):
        yield Check(
            "compiled layer", functools.partial(_logits, device, [9], graphs="compile"), fp32_tolerance, _NO_GRAPHS
        )
    yield Check("denoising loop", functools.partial(_denoising, device), 5 * fp32_tolerance, graphs_or_kernels)
    if importlib.util.find_spec("neural_compressor") and backends.of(device).device.has_fp8:
        yield Check("FP8", functools.partial(_fp8, device), 0.3, "quant_config=False (unset QUANT_CONFIG)")
    if world.size() > 1:
        sharded = functools.partial(_generation, device, tensor_parallel=True)
        yield Check(f"sharding over {world.size()} ranks", sharded, 0, "tensor_parallel=False (one rank)")
