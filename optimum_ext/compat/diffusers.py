"""Every use of diffusers' private names. diffusers is imported late, since a language model never needs it."""

import contextlib
import importlib
import inspect
from collections.abc import Callable, Collection, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed import _functional_collectives
from torch.distributed.device_mesh import DeviceMesh

from . import diffusers_caches
from .signatures import mentions

if TYPE_CHECKING:
    from diffusers import ContextParallelConfig, DiffusionPipeline, ModelMixin
    from diffusers.models.attention_processor import AttentionProcessor

RESIZES_SOURCES = "_auto_resize"  # the argument by which Kontext scales its sources to a size that it was trained on
_SPLITS_SEQUENCE = "diffusers.hooks.context_parallel"


def is_hook_wrapper(forward: object) -> bool:
    """Say whether `enable_cache` or its like put this around a module's `forward`."""
    return getattr(getattr(forward, "func", None), "__module__", None) == "diffusers.hooks.hooks"


def innermost_forward(module: object) -> tuple[dict[str, Any], str] | None:
    """Find the dict and key under which diffusers' hooks keep the `forward` that they wrap, and later put back."""
    references = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", None)
    if not references:
        return None
    key = "forward" if references[0].original_forward is None else "original_forward"
    return vars(references[0]), key


def stateful_hook(module: nn.Module, step_caches: Collection[str] = ()) -> str | None:
    """Name one of a module's diffusers hooks that a graph could not replay, other than those of `step_caches`."""
    hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {})
    for name, hook in hooks.items():
        if type(hook).__module__ != _SPLITS_SEQUENCE and diffusers_caches.kind_of(hook) not in step_caches:
            return name
    return None


def skips_by_values(module: nn.Module) -> bool:
    """Say whether a module has a step cache that looks at its tensors to decide what to skip."""
    hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {})
    return any(name.startswith(("fbc_", "sea_cache")) for name in hooks)


def chosen_backend(processor: "AttentionProcessor") -> str | None:
    """Return the attention back end that the user has set."""
    backend = getattr(processor, "_attention_backend", None)
    return getattr(backend, "value", backend)


def context_parallel(owner: "ModelMixin | AttentionProcessor") -> "ContextParallelConfig | None":
    """Return the config by which a model or a processor shares its tokens between ranks, if it does."""
    return getattr(getattr(owner, "_parallel_config", None), "context_parallel_config", None)


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """List the blocks that diffusers' own `compile_repeated_blocks` would compile."""
    names = getattr(model, "_repeated_blocks", None) or ()
    return [module for module in model.modules() if type(module).__name__ in names]


def has_context_plan(model: nn.Module) -> bool:
    """Say whether diffusers knows how to share this model's tokens between ranks."""
    return bool(getattr(model, "_cp_plan", None))


def split_sequence(model: "ModelMixin", mesh: DeviceMesh, device: torch.device) -> None:
    """Share a model's tokens between ranks. `enable_parallelism` does the same, but fails on a CPU."""
    import diffusers

    ulysses = diffusers.ContextParallelConfig(ulysses_degree=mesh["ulysses"].size())
    model._parallel_config = diffusers.ParallelConfig(context_parallel_config=ulysses)
    model._parallel_config.setup(torch.distributed.get_rank(), torch.distributed.get_world_size(), device, mesh=mesh)
    importlib.import_module(_SPLITS_SEQUENCE).apply_context_parallel(model, ulysses, model._cp_plan)


def context_group(config: "ContextParallelConfig") -> torch.distributed.ProcessGroup:
    """Return the group of the ranks that share one sequence."""
    return config._flattened_mesh.get_group()


def share_parallel_config(model: nn.Module, processor: "AttentionProcessor") -> None:
    processor._parallel_config = model._parallel_config


def ulysses_attention(
    processor: "AttentionProcessor", q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kernel: Callable[..., Tensor]
) -> Tensor:
    """Run diffusers' exchange of heads for tokens around `kernel(q, k, v, mask)`. All take [B, L, H, D]."""
    from diffusers.models.attention_dispatch import _templated_context_parallel_attention

    return _templated_context_parallel_attention(
        q,
        k,
        v,
        mask,
        forward_op=lambda context, *inputs, **_: kernel(*inputs[:4]),
        backward_op=None,
        _parallel_config=processor._parallel_config,
    )


def arrived(tensor: Tensor) -> Tensor:
    """Wait for the last gather of context parallelism, which returns before its data has come."""
    return tensor.wait() if isinstance(tensor, _functional_collectives.AsyncCollectiveTensor) else tensor


def can_tile(vae: "ModelMixin") -> bool:
    """Say whether a VAE's tiling works. In diffusers 0.35 it overlooks the patches of Wan 2.2's."""
    has_patches = hasattr(vae, "clear_cache") and vae.config.get("patch_size")
    return not has_patches or mentions(type(vae).tiled_decode, "unpatchify")


@contextlib.contextmanager
def lora_scaled(model: nn.Module, scale: float) -> Iterator[None]:
    """Scale a model's LoRAs as its own `forward` would, for work that is done outside that."""
    if scale == 1:
        yield
        return
    from diffusers.utils import scale_lora_layers, unscale_lora_layers

    scale_lora_layers(model, scale)
    try:
        yield
    finally:
        unscale_lora_layers(model, scale)


def trained_sizes(pipe: "DiffusionPipeline") -> list[tuple[int, int]]:
    """Return the widths and heights that a pipeline scales its sources to, if it has a list of them."""
    return getattr(inspect.getmodule(type(pipe)), "PREFERRED_KONTEXT_RESOLUTIONS", [])


def is_guided_at(pipe: "DiffusionPipeline", guidance_scale: float) -> bool:
    """Say whether a call with this scale would make a pass for the negative prompt."""
    probe = SimpleNamespace(_guidance_scale=guidance_scale, config=pipe.config, unet=getattr(pipe, "unet", None))
    return bool(type(pipe).do_classifier_free_guidance.__get__(probe))


def single_file_config(path: str) -> str:
    """Name the hub repository that diffusers takes a single file's configs from."""
    from diffusers.loaders import single_file_utils

    checkpoint = single_file_utils.load_single_file_checkpoint(path)
    return single_file_utils.fetch_diffusers_config(checkpoint)["pretrained_model_name_or_path"]
