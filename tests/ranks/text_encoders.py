"""Every rank checks its share of a pipeline's T5 against stock. Arguments: the device, a folder, and checks."""

import os
import sys

import checkpoints
import peft
import torch
import transformers as T
from helpers import assert_draws_as_stock, draw, optimized

import optimum_ext
from optimum_ext.parallel import world
from optimum_ext.testing import samples
from optimum_ext.testing.samples import error

DEVICE, FOLDER, *CHECKS = sys.argv[1:]
TOKENS = torch.randint(3, 90, (2, 9), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(9) < torch.tensor([[9], [4]])).long()


def wan_with(kind, **changes):
    """Three heads do not divide by two ranks, and T5's second block borrows its position bias."""
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 37, "num_layers": 2, "num_heads": 3, "feed_forward_proj": "gated-gelu"}
    config = kind.config_class(vocab_size=samples.VOCABULARY, **(sizes | changes))
    return checkpoints.wan(text_encoder=samples.randomized(kind(config)))


def encoding_error(fast, stock):
    return error(*(pipe.text_encoder(TOKENS, MASK).last_hidden_state for pipe in (fast, stock)))


def shares():
    for kind, activation in (
        (T.T5EncoderModel, "gated-gelu"),
        (T.T5EncoderModel, "relu"),
        (T.UMT5EncoderModel, "gated-gelu"),
    ):
        stock = wan_with(kind, feed_forward_proj=activation)
        fast = optimized(stock, DEVICE, tensor_parallel=True)
        assert encoding_error(fast, stock) < 1e-5
        held, whole = (sum(map(torch.numel, pipe.text_encoder.encoder.block.parameters())) for pipe in (fast, stock))
        report = optimum_ext.report(fast)
        assert held < 0.65 * whole and sum(name.startswith("text_encoder") for name in report.sharded) == 4
        assert report.fast_calls == 1 and not report.slow_calls


def fp16_keeps_wo_in_fp32():
    stock = wan_with(T.UMT5EncoderModel)
    fast = optimized(stock, DEVICE, tensor_parallel=True, dtype=torch.float16)
    ours, whole = (pipe.text_encoder.encoder.block[0].layer[1].DenseReluDense for pipe in (fast, stock))
    own = world.part(37, world.rank(), world.size())
    assert ours.wi_0.weight.dtype == torch.float16 and ours.wo.weight.cpu().equal(whole.wo.weight[:, own])
    assert encoding_error(fast, stock) < 0.02


def an_adapter_keeps_it_whole():
    stock = wan_with(T.T5EncoderModel)
    adapter = peft.LoraConfig(r=2, target_modules=["block.1.layer.0.SelfAttention.q"], init_lora_weights=False)
    torch.manual_seed(0)
    peft.inject_adapter_in_model(adapter, stock.text_encoder).eval()
    fast = optimized(stock, DEVICE, tensor_parallel=True)
    assert encoding_error(fast, stock) < 1e-5
    assert "not a plain linear" in optimum_ext.report(fast).left["text_encoder.encoder.block.0.layer.0.SelfAttention"]


def fp8_and_saved_graphs():
    os.chdir(FOLDER)
    os.environ["PT_HPU_RECIPE_CACHE_CONFIG"] = f"{FOLDER}/recipes,false,8192"
    stock, options = wan_with(T.UMT5EncoderModel), {"num_frames": 1, "num_inference_steps": 2, "guidance_scale": 1.5}
    measuring = optimized(stock, DEVICE, tensor_parallel=True, quant_config="maxabs_measure")
    expected = assert_draws_as_stock(measuring, stock, **options)
    optimum_ext.finish_measurement(measuring)
    first, second = (optimized(stock, DEVICE, tensor_parallel=True, quant_config="maxabs_quant") for _ in range(2))
    assert 1e-4 < error(draw(first, **options), expected) < 0.15 and encoding_error(first, stock) < 1e-5
    if DEVICE == "hpu":
        optimum_ext.save_graphs(first, "graphs")
        optimum_ext.load_graphs(second, "graphs")
        built = optimum_ext.report(second).graphs_built
        assert error(draw(second, **options), expected) < 0.15 and optimum_ext.report(second).graphs_built == built


with torch.no_grad():
    for check in CHECKS:
        globals()[check]()
print(f"rank {world.rank()} passed")
