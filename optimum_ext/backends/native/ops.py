"""The C++ kernels as calls on tensors. Every shape, stride and dtype is checked here, since the C++ sees addresses."""

import ctypes
import functools
from collections.abc import Hashable
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from ..experts import Experts, Routing, activation_name
from ..fused import LayerWeights, LowRank, Norm, Projection
from . import build

MAX_ROWS = 64  # of a product or a layer; product.h has the same number
WEIGHT_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # each with its number in `Array::Type`
ACTIVATIONS = {"silu": 0, "gelu": 1}  # each with its number in `Activation`
STATE_DTYPES = (torch.float32, torch.bfloat16)  # of activations and of the KV pool


# These mirror the C++ structs.
class _Array(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("type", c_int64)]


class _Projection(ctypes.Structure):
    _fields_ = [("weight", _Array), ("bias", _Array), ("outputs", c_int64), ("width", c_int64)]


class _Norm(ctypes.Structure):
    _fields_ = [("weight", _Array), ("eps", c_double)]


class _Heads(ctypes.Structure):
    _fields_ = [("queries", c_int64), ("keys", c_int64), ("size", c_int64), ("scale", c_double)]


class _Pages(ctypes.Structure):
    _fields_ = [
        *((name, c_void_p) for name in ("tokens", "tables")),
        *((name, c_int64) for name in ("num_tokens", "num_tables", "table_size", "block_size")),
    ]


class _Pool(ctypes.Structure):
    _fields_ = [("keys", _Array), ("values", _Array), ("num_slots", c_int64)]


class _LowRank(ctypes.Structure):
    _fields_ = [("down", _Array), ("up", _Array), ("owners", c_void_p), ("rank", c_int64), ("outputs", c_int64)]


class _Layer(ctypes.Structure):
    _fields_ = [
        *((name, _Norm) for name in ("attention_norm", "query_norm", "key_norm", "mlp_norm")),
        *((name, _Projection) for name in ("qkv", "output", "gate_up", "down")),
        ("heads", _Heads),
        ("adapters", _LowRank * 7),
    ]


class _Experts(ctypes.Structure):
    _fields_ = [
        *((name, _Array) for name in ("gate_up", "down")),
        *((name, c_int64) for name in ("first_id", "count", "width", "inner", "activation")),
    ]


class _Routing(ctypes.Structure):
    _fields_ = [("expert_ids", c_void_p), ("weights", c_void_p), ("tokens", c_int64), ("top_k", c_int64)]


class _Convolution(ctypes.Structure):
    _fields_ = [
        *((name, c_void_p) for name in ("input", "weight", "bias", "output")),
        *((name, c_int64) for name in ("batch", "channels", "filters", "frames", "depth", "height", "width")),
    ]


# The arguments before the number of threads, and the result.
_SIGNATURES: dict[str, tuple[list[type], type]] = {
    "project": ([POINTER(_Projection), c_void_p, c_void_p, c_int64, c_int64], c_char_p),
    "attend": ([POINTER(_Heads), POINTER(_Pages), POINTER(_Pool), c_void_p, c_void_p], c_char_p),
    "run_layer": ([POINTER(_Layer), POINTER(_Pages), POINTER(_Pool), *[c_void_p] * 5], c_char_p),
    "run_experts": ([POINTER(_Experts), POINTER(_Routing), c_void_p, c_void_p], c_char_p),
    "convolve": ([POINTER(_Convolution)], c_char_p),
    "same_values": ([c_void_p, POINTER(_Array), c_int64], c_bool),
}


@functools.cache
def _library() -> ctypes.CDLL | str:
    """Return the library, or why there is none."""
    try:
        library = build.load()
    except build.BuildFailed as reason:
        return str(reason)
    for name, (arguments, result) in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [*arguments, c_int], result
    return library


def why_absent() -> str | None:
    """Say why the kernels cannot run here. The first call builds them."""
    library = _library()
    return library if isinstance(library, str) else None


def _call(name: str, *arguments: object) -> None:
    if problem := getattr(_library(), name)(*arguments, torch.get_num_threads()):
        raise RuntimeError(f"The native kernel {name} failed: {problem.decode()}.")


def _address(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> int:
    if not (tensor.shape == shape and tensor.dtype == dtype and tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError(
            f"A native kernel needs a contiguous {dtype} tensor of {list(shape)} on the CPU. "
            f"It got {tensor.dtype} of {list(tensor.shape)} with strides {list(tensor.stride())} on {tensor.device}."
        )
    return tensor.data_ptr()


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"A native kernel needs {what}.")


def _array(tensor: Tensor | None, *shape: int) -> _Array:
    if tensor is None:
        return _Array()
    _require(tensor.dtype in WEIGHT_DTYPES, "weights in fp32, bf16 or fp16")
    return _Array(_address(tensor, shape, tensor.dtype), WEIGHT_DTYPES[tensor.dtype])


def _projection(projection: Projection | None, outputs: int, width: int) -> _Projection:
    if projection is None:
        return _Projection()
    return _Projection(_array(projection.weight, outputs, width), _array(projection.bias, outputs), outputs, width)


def _low_rank(stack: LowRank | None, outputs: int, width: int) -> _LowRank:
    if stack is None:
        return _LowRank(outputs=outputs)
    rank = len(stack.owners)
    weights = _array(stack.down, rank, width), _array(stack.up, rank, outputs)
    return _LowRank(*weights, _address(stack.owners, (rank,), torch.int32), rank, outputs)


def _norm(norm: Norm | None, width: int) -> _Norm:
    return _Norm() if norm is None else _Norm(_array(norm.weight, width), norm.eps)


def _heads(queries: int, keys: int, size: int, scale: float) -> _Heads:
    _require(min(queries, keys, size) > 0 and queries % keys == 0, "the same number of query heads for each key head")
    return _Heads(queries, keys, size, scale)


def _pool(keys: Tensor, values: Tensor, heads: int, size: int) -> _Pool:
    dtype, shape = keys.dtype, (keys.shape[0], heads, size)
    _require(dtype in STATE_DTYPES, "a KV pool in fp32 or bf16")
    return _pool_struct(_address(keys, shape, dtype), _address(values, shape, dtype), WEIGHT_DTYPES[dtype], shape[0])


@functools.lru_cache(1024)  # making one takes longer than all the checks
def _pool_struct(keys: int, values: int, dtype_number: int, num_slots: int) -> _Pool:
    return _Pool((keys, dtype_number), (values, dtype_number), num_slots)


def is_plain(weight: Tensor) -> bool:
    is_dense = type(weight) is Tensor and weight.layout == torch.strided and weight.is_contiguous()
    return is_dense and weight.is_cpu and weight.dtype in WEIGHT_DTYPES


def _memory_of(*parts: object) -> list[Tensor]:
    """Return tensors that keep the parts' memory alive, even if a parameter's `data` is replaced."""
    values = (value for part in parts if isinstance(part, Projection | Norm | LowRank) for value in part)
    return [value.detach() for value in values if isinstance(value, Tensor)]


class Product:
    """A linear layer."""

    @staticmethod
    def fits(projection: Projection) -> bool:
        weight, bias = projection
        has_shapes = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
        return has_shapes and all(map(is_plain, _memory_of(projection)))

    def __init__(self, projection: Projection) -> None:
        self.outputs, self.width = projection.weight.shape
        self._projection = _projection(projection, self.outputs, self.width)
        self._memory = _memory_of(projection)

    def __call__(self, hidden: Tensor) -> Tensor:
        hidden = hidden.contiguous()
        dtype, leading = hidden.dtype, hidden.shape[:-1]
        _require(dtype in STATE_DTYPES, "an input in fp32 or bf16")
        output = hidden.new_empty(*leading, self.outputs)
        addresses = _address(hidden, (*leading, self.width), dtype), output.data_ptr()
        _call("project", self._projection, *addresses, WEIGHT_DTYPES[dtype], leading.numel())
        return output


def convolve(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve [B, C, T, H, W] with [K, C, D, 3, 3] in fp32. Rows and columns are padded by one, and frames are not."""
    batch, channels, length, height, width = states.shape
    filters, _, depth, _, _ = weight.shape
    frames = length - depth + 1
    _require(min(*states.shape, *weight.shape, frames) > 0, "a convolution with inputs and outputs")
    states = states.contiguous()
    output = states.new_empty(batch, filters, frames, height, width)
    addresses = (
        _address(states, states.shape, torch.float32),
        _address(weight, (filters, channels, depth, 3, 3), torch.float32),
        None if bias is None else _address(bias, (filters,), torch.float32),
        output.data_ptr(),
    )
    _call("convolve", _Convolution(*addresses, batch, channels, filters, frames, depth, height, width))
    return output


class Pages:
    """Where the keys of a pass's tokens lie.

    `tokens` is [tokens, 3]: each one's row of `tables`, the first key that it sees, and its own index in its sequence.
    """

    def __init__(self, tokens: Tensor, tables: Tensor, block_size: int) -> None:
        _require(tables.ndim == 2 and 0 < block_size < 2**31, "block tables of two dimensions, and a block size")
        self.num_tokens = len(tokens)
        addresses = _address(tokens, (len(tokens), 3), torch.int32), _address(tables, tables.shape, torch.int32)
        self.struct = _Pages(*addresses, len(tokens), *tables.shape, block_size)
        self._memory = tokens, tables
        self._rotary: dict[Hashable, tuple[list[int], object]] = {}

    def rotary_addresses(self, rotary: tuple[Tensor, ...], head_size: int, dtype: torch.dtype) -> list[int]:
        """Check a pass's rotary tables once, for all the layers that share them."""
        key = id(rotary), head_size, dtype
        if key not in self._rotary:
            cos, sin = (table.contiguous() for table in rotary)
            addresses = [_address(table, (1, 1, self.num_tokens, head_size), dtype) for table in (cos, sin)]
            self._rotary[key] = addresses, (rotary, cos, sin)  # which keeps the id and the addresses valid
        return self._rotary[key][0]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Store k and v in the pool, and attend. Takes [1, heads, tokens, size], and returns [1, tokens, hidden]."""
        _require(k.shape == v.shape, "keys and values of one shape")
        num_heads, kv_heads, size = q.shape[1], k.shape[1], q.shape[3]
        heads, pool = _heads(num_heads, kv_heads, size, scale), _pool(keys, values, kv_heads, size)
        qkv = torch.cat([q, k, v], 1).transpose(1, 2).float().contiguous()
        address = _address(qkv, (1, self.num_tokens, num_heads + 2 * kv_heads, size), torch.float32)
        output = keys.new_empty(1, self.num_tokens, num_heads * size)
        _call("attend", heads, self.struct, pool, address, output.data_ptr())
        return output


class Layer:
    """A whole decoder layer in one call, or with no MLP its first half."""

    @staticmethod
    def fits(weights: LayerWeights) -> bool:
        is_all_plain = all(map(is_plain, _memory_of(*weights)))
        return is_all_plain and weights.qkv.weight.dtype in STATE_DTYPES and weights.head_size % 2 == 0

    def __init__(self, weights: LayerWeights) -> None:
        self.kv_heads, self.head_size = weights.kv_heads, weights.head_size
        self.width = len(weights.output.weight)
        inner = weights.down.weight.shape[1] if weights.down else 0
        _require((weights.gate_up is None) == (weights.down is None), "both projections of an MLP, or neither")
        _require(self.head_size % 2 == 0, "an even head size")
        queries, keys = weights.heads * self.head_size, self.kv_heads * self.head_size
        outputs = (queries, keys, keys, self.width, inner, inner, self.width)
        inputs = (self.width, self.width, self.width, queries, self.width, self.width, inner)
        self._struct = _Layer(
            _norm(weights.attention_norm, self.width),
            _norm(weights.query_norm, self.head_size),
            _norm(weights.key_norm, self.head_size),
            _norm(weights.mlp_norm, self.width),
            _projection(weights.qkv, (weights.heads + 2 * self.kv_heads) * self.head_size, self.width),
            _projection(weights.output, self.width, weights.heads * self.head_size),
            _projection(weights.gate_up, 2 * inner, self.width),
            _projection(weights.down, self.width, inner),
            _heads(weights.heads, self.kv_heads, self.head_size, weights.scale),
            tuple(_low_rank(*sizes) for sizes in zip(weights.adapters, outputs, inputs, strict=True)),
        )
        self._memory = _memory_of(*weights, *weights.adapters)

    def __call__(
        self,
        hidden: Tensor,
        rotary: tuple[Tensor, ...],
        keys: Tensor,
        values: Tensor,
        pages: Pages,
        adapter_ids: Tensor | None = None,
    ) -> Tensor:
        """Run on [1, tokens, hidden size]. `rotary` is as `Kernels.rotary_tables` gives it."""
        dtype = keys.dtype
        pool = _pool(keys, values, self.kv_heads, self.head_size)
        hidden = hidden.contiguous()
        address = _address(hidden, (1, pages.num_tokens, self.width), dtype)
        output = torch.empty_like(hidden)
        tables = pages.rotary_addresses(rotary, self.head_size, dtype)
        adapters = None if adapter_ids is None else _address(adapter_ids, (pages.num_tokens,), torch.int32)
        _call("run_layer", self._struct, pages.struct, pool, address, *tables, adapters, output.data_ptr())
        return output


def can_mix(experts: Experts) -> bool:
    stacks = (experts.gate_up, experts.down)
    return activation_name(experts.activation) in ACTIVATIONS and all(is_plain(stack.detach()) for stack in stacks)


def mix(hidden: Tensor, routing: Routing, experts: Experts) -> Tensor:
    """Sum the experts that each of [tokens, hidden size] states has chosen, by their weights."""
    gate_up, down = experts.narrow or (experts.gate_up, experts.down)
    count, width, inner = down.shape
    stacks = _array(gate_up, count, 2 * inner, width), _array(down, count, width, inner)
    activation = ACTIVATIONS[activation_name(experts.activation) or ""]
    tokens, top_k = routing.expert_ids.shape
    expert_ids, weights = routing.expert_ids.long().contiguous(), routing.weights.float().contiguous()
    choices = _address(expert_ids, (tokens, top_k), torch.int64), _address(weights, (tokens, top_k), torch.float32)
    wide = hidden.float().contiguous()
    output = torch.zeros_like(wide)
    _call(
        "run_experts",
        _Experts(*stacks, experts.first_id, count, width, inner, activation),
        _Routing(*choices, tokens, top_k),
        _address(wide, (tokens, width), torch.float32),
        output.data_ptr(),
    )
    return output.to(hidden.dtype)


def same_values(wide: Tensor, narrow: Tensor) -> bool:
    """Whether a tensor of 16 bits holds the very values of one in fp32."""
    arguments = _address(wide, wide.shape, torch.float32), _array(narrow, *wide.shape), wide.numel()
    library = _library()
    assert not isinstance(library, str)
    return library.same_values(*arguments, torch.get_num_threads())
