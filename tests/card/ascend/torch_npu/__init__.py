"""A simulated Ascend card: `npu_fusion_attention` as its documentation describes it, over `simcard`."""

import types

import simcard
import torch

npu = types.ModuleType("torch_npu.npu")
npu.get_device_name = lambda device=None: "Ascend910B (simulated)"
npu.empty_cache = lambda: simcard.note("empty_cache")
npu.Stream, npu.Event = torch.Stream, torch.Event  # DeepSpeed names them as it is imported
simcard.install("npu", npu)


def npu_fusion_attention(query, key, value, head_num, input_layout, pse=None, padding_mask=None, atten_mask=None,
                         scale=1.0, keep_prob=1.0, sparse_mode=0):  # fmt: skip
    assert input_layout == "BNSD" and padding_mask is None and 0 < keep_prob <= 1 and sparse_mode in (0, 1, 2, 3)
    assert query.dtype == key.dtype == value.dtype and key.shape == value.shape and query.device.type == "npu"
    batch, heads, length, size = query.shape
    keys = key.shape[2]
    assert head_num == heads <= 256 and size <= 768 and heads % key.shape[1] == 0
    simcard.note("npu_attention", sparse_mode=sparse_mode)
    key, value = (tensor.repeat_interleave(heads // key.shape[1], 1).float() for tensor in (key, value))
    scores = query.float() @ key.transpose(-1, -2)
    if pse is not None:
        assert pse.dtype == query.dtype and pse.shape == scores.shape
        scores = scores + pse.detach()  # before scaling
    scores = scores * scale
    if atten_mask is not None:  # with none, the mode is ignored
        assert atten_mask.dtype in (torch.bool, torch.uint8)
        if sparse_mode >= 2:
            assert atten_mask.shape == (2048, 2048)
            shift = keys - length if sparse_mode == 3 else 0
            atten_mask = atten_mask[shift : shift + length, :keys]
        allowed = [(batch, heads), (batch, 1), (1, 1), ()]
        assert atten_mask.shape in [(*front, length, keys) for front in allowed], "no other axis is broadcast"
        scores = scores.masked_fill(atten_mask.bool(), -torch.inf)  # a row with no key comes out as NaN
    weights = torch.nn.functional.dropout(scores.softmax(-1), 1 - keep_prob)
    return (weights @ value).to(query.dtype), None, None, None, 0, 0, 0
