"""Tensor parallelism: each rank keeps whole heads, and shares of the MLPs and the output head."""

import functools
from collections import OrderedDict
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import models, patches
from ..attached import Attached
from ..compat import accepts
from ..errors import OptimumExtError
from ..layers.fp8_weights import Fp8Module, frozen
from ..layers.quantized_linear import RoundingLinear
from ..layers.spread_norm import SpreadRMSNorm
from ..models.base.fp8_experts import FP8_EXPERTS_SHARD, Fp8Experts
from ..patches import weight_formats
from ..patches.moving import kept_in_fp32
from ..patches.rule import Shard
from ..patches.sharding import SHARDING, Sharding
from . import world

_VOCABULARY_PADDING = Attached[tuple[int, int]]("vocabulary_padding")  # tokens before and after this rank's share


def share(heads: int, kv_heads: int, rank: int, ranks: int) -> tuple[range, range]:
    """Return a rank's query heads and key heads. With fewer key heads than ranks, each has several copies."""
    group_size = heads // kv_heads
    if kv_heads >= ranks:
        keys = world.part(kv_heads, rank, ranks)
        return range(keys.start * group_size, keys.stop * group_size), keys
    key = next(key for key in range(kv_heads) if rank in world.part(ranks, key, kv_heads))
    holders = world.part(ranks, key, kv_heads)
    own = world.part(group_size, rank - holders.start, len(holders))
    return range(key * group_size + own.start, key * group_size + own.stop), range(key, key + 1)


def _shardable(target: patches.Target) -> list[tuple[str, nn.Module, Shard]]:
    return [
        (f"{name}.{plan.at}".strip("."), module.get_submodule(plan.at), plan)
        for name, module in patches.named_modules(target)
        for plan in _plans(module)
        if not plan.at or getattr(module, plan.at) is not None
    ]


def _plans(module: nn.Module) -> tuple[Shard, ...]:
    return (FP8_EXPERTS_SHARD,) if isinstance(module, Fp8Experts) else models.SHARDS.get(patches.origin(module), ())


def _foreign_layers(module: nn.Module, plan: Shard) -> dict[str, nn.Module]:
    """Return the layers of a plan that are of no kind that can be split."""
    return {
        path: layer
        for path, layer in _present(module, (*plan.columns, *plan.keys, *plan.rows)).items()
        if type(layer) not in (nn.Linear, nn.Conv2d) and not isinstance(layer, RoundingLinear)
    }


def _why_model_whole(model: nn.Module) -> str | None:
    """Say why a model's `all_or_none` plans cannot all be followed."""
    for name, module, plan in _shardable(model):
        if plan.all_or_none:
            for path in _foreign_layers(module, plan):
                return f"its model has {name}.{path}, which is not a plain linear layer"
    return weight_formats.fallback_reason(model)


def check(target: patches.Target) -> None:
    """Refuse a model that cannot be sharded, before anything is changed."""
    for name, module, plan in _shardable(target):
        if not (plan.all_or_none or plan.fallback_reason(module)):
            for path, layer in _foreign_layers(module, plan).items():
                raise OptimumExtError(f"Cannot shard {name}.{path}, a {type(layer)}. Merge adapters first.")
    for model in patches.main_models(target).values():
        reasons = [_why_whole(module, plan) for _, module, plan in _shardable(model)]
        if all(reasons):
            reason = reasons[0] if reasons else "it is not of a supported family"
            raise OptimumExtError(f"Nothing of {type(model).__name__} can be sharded: {reason}. Run it on one rank.")


def apply(target: patches.Target, device: torch.device, dtype: torch.dtype) -> None:
    layers = world.join_deepspeed(device).module_inject.layers
    world.share_random_state()
    for model in patches.components(target).values():
        why_model_whole = _why_model_whole(model)
        for _, module, plan in _shardable(model):
            if plan.all_or_none and why_model_whole:
                SHARDING.set(module, Sharding(kept_whole=why_model_whole))
            elif reason := _why_whole(module, plan):
                SHARDING.set(module, Sharding(kept_whole=reason))
            else:
                _shard(module, plan, layers, dtype, kept_in_fp32(model, dtype))
        _shard_head(model, layers, dtype)


def _shard_head(model: nn.Module, layers: ModuleType, dtype: torch.dtype) -> None:
    """Give each rank a share of the vocabulary. A head that is tied to the embeddings stays whole, as they do."""
    head = getattr(model, "lm_head", None)
    if type(head) is not nn.Linear or head.out_features < world.size():
        return
    if sum(weight is head.weight for _, weight in model.named_parameters(remove_duplicate=False)) > 1:
        return
    own = world.part(head.out_features, world.rank(), world.size())
    rows = slice(own.start, own.stop)
    model.lm_head = _deepspeed_layer(
        layers.LinearLayer, head.weight[rows], None if head.bias is None else head.bias[rows], dtype
    )
    _VOCABULARY_PADDING.set(model, (own.start, head.out_features - own.stop))
    SHARDING.set(model.lm_head, Sharding())


def gather_logits(target: patches.Target) -> None:
    """Have each sharded head return all ranks' scores. It must follow quantizing, which replaces the head."""
    for model in patches.components(target).values():
        if padding := _VOCABULARY_PADDING.get(model):
            head = model.get_submodule("lm_head")
            head._forward_hooks = OrderedDict(head._forward_hooks)  # the quantizer's layer shares the one that it wraps
            head.register_forward_hook(functools.partial(_whole_logits, padding))


def _whole_logits(padding: tuple[int, int], head: nn.Module, inputs: object, share: Tensor) -> Tensor:
    """Join the ranks' logits as a sum of padded shares, since an all-gather needs shares of one size."""
    logits = F.pad(share, padding)
    torch.distributed.all_reduce(logits)
    return logits


def _present(module: nn.Module, paths: tuple[str, ...]) -> dict[str, Any]:
    children = dict(module.named_modules(remove_duplicate=False))
    return {path: children[path] for path in paths if path in children}


def _heads(module: nn.Module, plan: Shard) -> int:
    if plan.heads:
        return plan.heads(module)
    first_row: Any = module.get_submodule(plan.rows[0])
    return first_row.weight.shape[1] // plan.head_size(module)


def _spanning_norms(module: nn.Module, plan: Shard) -> dict[str, Any]:
    norms = _present(module, plan.norms).items()
    return {path: norm for path, norm in norms if norm.weight is not None and len(norm.weight) > plan.head_size(module)}


def _why_whole(module: nn.Module, plan: Shard) -> str | None:
    if reason := plan.fallback_reason(module):
        return reason
    if (heads := _heads(module, plan)) < world.size():
        return f"it has {heads} heads for {world.size()} ranks, so each rank keeps it whole"
    if any(type(norm).__name__ != "RMSNorm" for norm in _spanning_norms(module, plan).values()):
        return "it has a layer norm across its heads"
    return None


def _kv_heads(module: nn.Module, plan: Shard) -> int:
    if plan.kv_heads:
        return plan.kv_heads(module)
    if plan.keys:
        return len(_present(module, plan.keys)[plan.keys[0]].weight) // plan.head_size(module)
    return _heads(module, plan)


def _shard(module: nn.Module, plan: Shard, layers: ModuleType, dtype: torch.dtype, fp32_names: set[str]) -> None:
    head_size, heads, kv_heads = plan.head_size(module), _heads(module, plan), _kv_heads(module, plan)
    queries, keys = share(heads, kv_heads, world.rank(), world.size())

    def features(size: int, own: range, total: int) -> Tensor:
        """Index the features of some heads. A gated projection is two halves side by side, and each is cut alike."""
        return torch.arange(size).view(-1, total, head_size)[:, own.start : own.stop].flatten()

    outputs = {path: torch.tensor(kept) for path, kept in plan.outputs(module, queries, keys).items()}
    for paths, own, total in ((plan.columns, queries, heads), (plan.keys, keys, kv_heads)):
        for path, whole in _present(module, paths).items():
            if path not in outputs:
                outputs[path] = features(len(whole.weight), own, total)
    for path, kept in outputs.items():
        owner, _, name = path.rpartition(".")
        parent = module.get_submodule(owner)
        whole = getattr(parent, name)
        if isinstance(whole, RoundingLinear):
            whole.keep_outputs(kept)
        elif isinstance(parent, Fp8Module):
            setattr(parent, name, frozen(whole[kept]))
        else:
            setattr(parent, name, _with_outputs(whole, kept, layers, dtype))
    inputs = {}
    for path, whole in _present(module, plan.rows).items():
        kept = inputs[path] = features(whole.weight.shape[1], queries, heads)
        if isinstance(whole, RoundingLinear):
            whole.keep_inputs(kept)
            continue
        weight = whole.weight[:, kept]
        if isinstance(whole, nn.Conv2d):  # it has no bias, and is the last thing that its module does
            module.set_submodule(path, _convolution(whole, weight, None, dtype))
            module.register_forward_hook(_all_reduced)
        else:
            row_dtype = torch.float32 if path in fp32_names else dtype
            reducing: Any = _deepspeed_layer(layers.LinearAllreduce, weight, whole.bias, row_dtype)
            reducing.mp_group = torch.distributed.group.WORLD  # it adds the whole bias once, after the all-reduce
            module.set_submodule(path, reducing)
    for path, norm in _spanning_norms(module, plan).items():
        weight = _parameter_copy(norm.weight[features(len(norm.weight), queries, heads)], dtype)
        module.set_submodule(path, SpreadRMSNorm(weight, heads * head_size, norm.eps).eval())
    for table in _present(module, plan.head_tables).values():
        table.weight = _parameter_copy(table.weight[:, queries.start : queries.stop], dtype)
        table.embedding_dim = len(queries)
    SHARDING.set(module, Sharding(heads=queries, inputs=inputs, outputs=outputs))
    for path, value in plan.counts(len(queries), len(keys), head_size).items():
        owner, _, attribute = path.rpartition(".")
        setattr(module.get_submodule(owner), attribute, value)
    vars(module).update(plan.derived_sizes(module))


def _with_outputs(
    whole: nn.Linear | nn.Conv2d | Tensor, kept: Tensor, layers: ModuleType, dtype: torch.dtype
) -> nn.Module | nn.Parameter:
    """Copy a layer or a parameter, with only some of its outputs."""
    if isinstance(whole, Tensor):
        return _parameter_copy(whole[kept], dtype)
    bias = None if whole.bias is None else whole.bias[kept]
    if isinstance(whole, nn.Conv2d):
        return _convolution(whole, whole.weight[kept], bias, dtype)
    return _deepspeed_layer(layers.LinearLayer, whole.weight[kept], bias, dtype)


def _all_reduced(module: nn.Module, inputs: object, share: Tensor) -> Tensor:
    total = share.clone(memory_format=torch.contiguous_format)
    torch.distributed.all_reduce(total)
    return total


def _parameter_copy(tensor: Tensor, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format), False)


def _convolution(whole: nn.Conv2d, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> nn.Conv2d:
    """Make a convolution like `whole` around a share of its weights. A depthwise one stays so."""
    groups = len(weight) if whole.groups > 1 else 1
    steps: dict[str, Any] = {name: getattr(whole, name) for name in ("kernel_size", "stride", "padding", "dilation")}
    part = nn.Conv2d(weight.shape[1] * groups, len(weight), **steps, groups=groups, bias=False, device="meta")
    part.weight, part.bias = _parameter_copy(weight, dtype), None if bias is None else _parameter_copy(bias, dtype)
    return part.eval()


def _deepspeed_layer(layer_class: type, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> nn.Module:
    """Make one of DeepSpeed's layers around a copy of a slice. Given no group, it cuts nothing itself."""
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    linear.weight = _parameter_copy(weight, dtype)
    if bias is not None:
        linear.bias = _parameter_copy(bias, dtype)
    if accepts(layer_class, "weight"):  # DeepSpeed 0.16.1, and Intel's fork of it
        return layer_class(weight=linear.weight, bias=linear.bias).eval()
    return layer_class(linear, None).eval()
