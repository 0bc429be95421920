"""What several test files do alike."""

import copy

import torch

import optimum_ext


def optimized(model, device, **options):
    """An fp32 copy on `device`, which leaves `model` as the stock reference."""
    return optimum_ext.optimize(copy.deepcopy(model), device=device, **{"dtype": torch.float32, **options})


def assert_generates_as_stock(fast, stock, inputs, **options):
    options.setdefault("max_new_tokens", 12)
    before = optimum_ext.report(fast).fast_calls
    torch.manual_seed(3)
    expected = stock.generate(**inputs, **options)
    torch.manual_seed(3)
    assert fast.generate(**inputs, **options).tolist() == expected.tolist()
    assert optimum_ext.report(fast).fast_calls == before + 1
    return expected[:, inputs["input_ids"].shape[1] :]
