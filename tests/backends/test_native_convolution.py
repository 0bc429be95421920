"""The native 3x3 convolution against torch in float64, and the layers that take it."""

import copy
import random

import checkpoints
import pytest
import torch
import torch.nn.functional as F
from targets import needs
from torch import nn
from torch.autograd import forward_ad

import optimum_ext
from optimum_ext.backends import cpu_kernels
from optimum_ext.backends.native import ops
from optimum_ext.patches import dense
from optimum_ext.testing import samples
from optimum_ext.testing.samples import error

pytestmark = needs("c++")


@pytest.fixture
def native_calls(monkeypatch):
    """The shapes of the weights that reach the kernel."""
    calls, convolve = [], ops.convolve
    monkeypatch.setattr(ops, "convolve", lambda *given: calls.append(given[1].shape) or convolve(*given))
    with torch.no_grad():
        yield calls


@pytest.mark.parametrize("seed", range(40))
def test_awkward_sizes_on_one_to_three_threads(seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1 + seed % 3)
    channels, filters = rng.choices([1, 3, 16, 17, 33, 70], k=2)
    batch, frames, depth = rng.choice([1, 2]), rng.choice([1, 2]), rng.choice([1, 3])
    height, width = rng.choice([1, 3, 4, 9]), rng.choice([1, 2, 4, 5, 15, 16, 17, 63, 201])
    states = torch.randn(batch, channels, frames + depth - 1, height, width)
    weight, bias = torch.randn(filters, channels, depth, 3, 3), rng.choice([None, torch.randn(filters)])
    expected = F.conv3d(states.double(), weight.double(), None if bias is None else bias.double(), padding=(0, 1, 1))
    output = ops.convolve(states, weight, bias)
    assert error(output, expected) < 3e-6
    assert output[-1:].equal(ops.convolve(states[-1:], weight, bias))  # whatever else is in the batch


@pytest.mark.parametrize(
    "changes, is_native",
    [
        ({}, True),
        ({"bias": False}, True),
        ({"padding": 0}, False),
        ({"padding": "same"}, False),
        ({"padding_mode": "circular"}, False),
        ({"stride": 2}, False),
        ({"dilation": 2}, False),
        ({"groups": 2}, False),
        ({"kernel_size": 1}, False),
        ({"dtype": torch.float64}, False),
    ],
)
def test_only_plain_layers_take_it(changes, is_native, native_calls):
    stock = nn.Conv2d(96, 160, **{"kernel_size": 3, "padding": 1, **changes})
    fast, states = copy.deepcopy(stock), torch.randn(2, 96, 5, 7, dtype=stock.weight.dtype)
    dense.apply(fast, widen=False)
    for given in (states, states.to(memory_format=torch.channels_last), states[0]):
        assert error(fast(given), stock(given)) < 3e-6
    assert len(native_calls) == 2 * is_native


def test_a_layer_follows_its_weights_and_leaves_gradients_and_errors_to_torch(native_calls):
    layer, states = nn.Conv2d(96, 96, 3, padding=1), torch.randn(1, 96, 6, 6)
    dense.apply(layer, widen=False)
    before = layer(states)
    layer.weight.data.neg_()
    layer.bias.data.neg_()
    assert error(layer(states), -before) < 1e-6 and len(native_calls) == 2
    with pytest.raises(RuntimeError, match="channels"):
        layer(torch.randn(1, 97, 6, 6))
    with torch.enable_grad():
        layer(states).sum().backward()
    assert layer.weight.grad is not None and len(native_calls) == 2


def test_forward_derivatives_pass_through_a_layer(native_calls):
    stock, (states, direction) = nn.Conv2d(96, 96, 3, padding=1), torch.randn(2, 1, 96, 6, 6)
    fast = copy.deepcopy(stock)
    dense.apply(fast, widen=False)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(states, direction)
        assert error(*(forward_ad.unpack_dual(layer(dual)).tangent for layer in (fast, stock))) < 1e-6


def test_with_no_compiler_there_is_one_warning(native_calls, monkeypatch, request):
    monkeypatch.setattr(ops, "why_absent", lambda: "there is no compiler")
    cpu_kernels._has_native_convolution.cache_clear()
    request.addfinalizer(cpu_kernels._has_native_convolution.cache_clear)
    layer, states = nn.Conv2d(96, 96, 3, padding=1), torch.randn(1, 96, 6, 6)
    expected = layer(states)
    dense.apply(layer, widen=False)
    with pytest.warns(UserWarning, match="there is no compiler") as caught:
        assert layer(states).equal(expected) and layer(states).equal(expected)
    assert len(caught) == 1 and not native_calls


def test_a_pipelines_report_says_whether_it_is_on(monkeypatch):
    pipe = optimum_ext.optimize(checkpoints.sd(), device="cpu")
    assert optimum_ext.report(pipe).native_kernels == "on"
    monkeypatch.setattr(ops, "why_absent", lambda: "there is no compiler")
    assert optimum_ext.report(pipe).native_kernels == "off, because there is no compiler"
    assert "options" in optimum_ext.report(optimum_ext.optimize(pipe, device="cpu", graphs="compile")).native_kernels


@pytest.mark.parametrize("family", ["Wan", "QwenImage"])
def test_a_causal_vae_reads_only_the_slices_that_meet_frames(family, native_calls):
    stock, pipe = samples.video_vae(family, base_dim=48), checkpoints.wan()
    pipe.vae = copy.deepcopy(stock)
    optimum_ext.optimize(pipe, device="cpu")
    for frames, depths in ((1, {1}), (3, {1, 2, 3})):
        latents = torch.randn(1, 4, frames, 6, 7)
        assert error(pipe.vae.decode(latents).sample, stock.decode(latents).sample) < 1e-5
        assert {shape[2] for shape in native_calls} == depths
    assert all(map(torch.equal, pipe.vae.state_dict().values(), stock.state_dict().values()))
