"""Context parallelism: each rank holds a share of the tokens, and trades it for a share of the heads to attend."""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from .. import compat, models
from ..errors import OptimumExtError
from ..models.base import attention_processors
from ..patches import provenance
from . import world


def check(model: nn.Module, ranks: int) -> None:
    name = type(model).__name__
    if not (models.is_denoiser(model) and compat.diffusers.has_context_plan(model)):
        raise OptimumExtError(
            f"The installed diffusers has no plan for context parallelism in {name}. Shard it instead."
        )
    if compat.diffusers.context_parallel(model):
        raise OptimumExtError(f"{name} has context parallelism already.")
    if (heads := models.denoiser_of(model).module.config.num_attention_heads) % ranks:
        raise OptimumExtError(f"{name} has {heads} heads, which {ranks} ranks cannot share for context parallelism.")
    _check_known(model)


def split(model: nn.Module, ranks: int, device: torch.device) -> None:
    """Share the model's tokens between each `ranks` ranks. Every rank must call it."""
    mesh = init_device_mesh(device.type, (world.size() // ranks, 1, ranks), mesh_dim_names=("image", "ring", "ulysses"))
    compat.diffusers.split_sequence(model, mesh, device)
    _share_config(model)


def check_processors(model: nn.Module) -> None:
    """Tell each attention processor of the other ranks, or refuse it: alone, it would attend within its share."""
    if compat.diffusers.context_parallel(model):
        _check_known(model)
        if any(map(provenance.foreign_diffusers_hook, model.modules())):
            check_stock_caches(model)
        _share_config(model)


def _share_config(model: nn.Module) -> None:
    for layer in _attentions(model).values():
        compat.diffusers.share_parallel_config(model, layer.processor)


def check_stock_caches(model: nn.Module) -> None:
    """Refuse to let diffusers' own hooks choose what to skip by one rank's tokens."""
    if compat.diffusers.context_parallel(model) and any(map(compat.diffusers.skips_by_values, model.modules())):
        raise OptimumExtError(
            "Under context parallelism, this step cache would skip other blocks on each rank. Disable it."
        )


def summed(model: nn.Module, values: Tensor) -> Tensor:
    """Add up the values of the ranks that share the model's tokens, if any do."""
    if config := compat.diffusers.context_parallel(model):
        values = values.to(torch.float32, copy=True)
        torch.distributed.all_reduce(values, group=compat.diffusers.context_group(config))
    return values


def _attentions(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: module for name, module in model.named_modules() if models.RULES.find(module) is attention_processors.RULE
    }


def _check_known(model: nn.Module) -> None:
    for name, layer in _attentions(model).items():
        kind = attention_processors.processor_name(layer)
        if kind not in attention_processors.FORWARDS or not hasattr(layer.processor, "_parallel_config"):
            raise OptimumExtError(
                f"Under context parallelism, {kind} in {name} could attend within one rank's tokens alone. "
                "Use the model's own attention processor."
            )
