"""Tensor parallelism: each rank keeps whole heads, and shares of the MLPs and the output head."""

import functools
from collections import OrderedDict
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import models, patches
from ..compat import accepts
from ..errors import OptimumExtError
from ..patches import record
from ..patches.rule import Shard
from . import group


def share(heads: int, kv_heads: int, rank: int, ranks: int) -> tuple[range, range]:
    """A rank's query heads and key heads. With fewer key heads than ranks, several ranks hold a copy of each."""
    each = heads // kv_heads
    if kv_heads >= ranks:
        keys = group.part(kv_heads, rank, ranks)
        return range(keys.start * each, keys.stop * each), keys
    key = next(key for key in range(kv_heads) if rank in group.part(ranks, key, kv_heads))
    holders = group.part(ranks, key, kv_heads)
    own = group.part(each, rank - holders.start, len(holders))
    return range(key * each + own.start, key * each + own.stop), range(key, key + 1)


def apply(target: Any, device: torch.device, dtype: torch.dtype) -> None:
    work = [
        (f"{name}.{plan.at}".strip("."), module.get_submodule(plan.at), plan)
        for name, module in patches.named_modules(target)
        for plan in models.SHARDS.get(patches.origin(module), ())
        if not plan.at or getattr(module, plan.at) is not None
    ]
    for name, module, plan in work:
        if not plan.obstacle(module):
            for path in (*plan.columns, *plan.keys, *plan.rows):
                if type(layer := module.get_submodule(path)) is not nn.Linear:
                    raise OptimumExtError(f"Cannot shard {name}.{path}, a {type(layer)}. Merge adapters first.")
    layers = group.join_deepspeed(device).module_inject.layers
    group.share_random_state()
    for _, module, plan in work:
        state = record.record_of(module)
        state.whole = plan.obstacle(module) or _shard(module, plan, layers, dtype)
        state.sharded = state.whole is None
    for model in patches.components(target).values():
        _shard_head(model, layers, dtype)


def _shard_head(model: nn.Module, layers: Any, dtype: torch.dtype) -> None:
    """Each rank scores a share of the vocabulary. A head that is tied to the embeddings stays whole, as they do."""
    head = getattr(model, "lm_head", None)
    if type(head) is not nn.Linear or head.out_features < group.size():
        return
    if sum(weight is head.weight for _, weight in model.named_parameters(remove_duplicate=False)) > 1:
        return
    own = group.part(head.out_features, group.rank(), group.size())
    rows = slice(own.start, own.stop)
    model.lm_head = _layer(layers.LinearLayer, head.weight[rows], None if head.bias is None else head.bias[rows], dtype)
    record.record_of(model).vocabulary_padding = (own.start, head.out_features - own.stop)
    record.record_of(model.lm_head).sharded = True


def gather_logits(target: Any) -> None:
    """Have each sharded head return all ranks' scores. It must follow quantizing, which replaces the head."""
    for model in patches.components(target).values():
        if (state := record.find(model)) and state.vocabulary_padding:
            head = model.get_submodule("lm_head")
            head._forward_hooks = OrderedDict(head._forward_hooks)  # the quantizer's layer shares the one that it wraps
            head.register_forward_hook(functools.partial(_whole_logits, state.vocabulary_padding))


def _whole_logits(padding: tuple[int, int], head: nn.Module, inputs: Any, share: Tensor) -> Tensor:
    """A sum of padded shares, since an all-gather needs them equal."""
    logits = F.pad(share, padding)
    torch.distributed.all_reduce(logits)
    return logits


def _linear(module: nn.Module, path: str) -> nn.Linear:
    return cast(nn.Linear, module.get_submodule(path))


def _shard(module: nn.Module, plan: Shard, layers: Any, dtype: torch.dtype) -> str | None:
    """Shard one module, or say why it stays whole."""
    unit = plan.head_size(module)
    heads = _linear(module, plan.rows[0]).in_features // unit
    kv_heads = _linear(module, plan.keys[0]).out_features // unit if plan.keys else heads
    if heads < group.size():
        return f"it has {heads} heads for {group.size()} ranks, so each rank keeps it whole"
    queries, keys = share(heads, kv_heads, group.rank(), group.size())

    def cut(weight: Tensor, dim: int, own: range, total: int) -> Tensor:
        # A gated projection is two halves side by side, and each is cut alike.
        blocks = weight.detach().unflatten(dim, (-1, total * unit))
        return blocks.narrow(dim + 1, own.start * unit, len(own) * unit).flatten(dim, dim + 1)

    for paths, own, total in ((plan.columns, queries, heads), (plan.keys, keys, kv_heads)):
        for path in paths:
            whole = _linear(module, path)
            bias = None if whole.bias is None else cut(whole.bias, 0, own, total)
            module.set_submodule(path, _layer(layers.LinearLayer, cut(whole.weight, 0, own, total), bias, dtype))
    for path in plan.rows:
        whole = _linear(module, path)
        reducing = _layer(layers.LinearAllreduce, cut(whole.weight, 1, queries, heads), whole.bias, dtype)
        reducing.mp_group = torch.distributed.group.WORLD  # it adds the whole bias once, after the all-reduce
        module.set_submodule(path, reducing)
    record.record_of(module).heads = queries
    for attribute, value in plan.counts(len(queries), len(keys), unit).items():
        setattr(module, attribute, value)
    return None


def _layer(kind: Any, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Any:
    """One of DeepSpeed's layers, around a copy of a slice. Given no group, it cuts nothing itself."""

    def own(tensor: Tensor) -> nn.Parameter:
        return nn.Parameter(tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format), False)

    linear = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    linear.weight = own(weight)
    if bias is not None:
        linear.bias = own(bias)
    if accepts(kind.__init__, "weight"):  # DeepSpeed 0.16.1, and Intel's fork of it
        return kind(weight=linear.weight, bias=linear.bias).eval()
    return kind(linear, None).eval()
