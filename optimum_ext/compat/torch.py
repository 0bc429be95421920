"""torch's private names, and the differences between its releases."""

import importlib.util
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _pytree

from .signatures import accepts

pytree = _pytree
TreeSpec = _pytree.TreeSpec
grouped_mm: Any = getattr(torch, "_grouped_mm", None)  # from torch 2.8
# Their `forward` is generated, so there is no telling whose code it runs.
OPAQUE_MODULES = (torch.jit.ScriptModule, torch.fx.GraphModule)
GLOBAL_HOOKS = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)


def is_traced() -> bool:
    """Whether something records or transforms torch's ops just now, and would miss work done outside them."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or forward_ad._current_level >= 0:
        return True
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._are_functorch_transforms_active()


def has_paged_varlen_attn() -> bool:
    """Whether torch has `varlen_attn`, in a release that takes a block table."""
    if importlib.util.find_spec("torch.nn.attention.varlen") is None:
        return False
    return accepts(importlib.import_module("torch.nn.attention.varlen").varlen_attn, "block_table")


def varlen_attn(*args: Any, **kwargs: Any) -> Tensor:
    from torch.nn.attention import varlen

    output = varlen.varlen_attn(*args, **kwargs)
    assert isinstance(output, Tensor)
    return output


def compile_package(program: torch.export.ExportedProgram, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch's own use of its own class
        torch._inductor.aoti_compile_and_package(program, package_path=str(path))


def load_package(path: Path, device: torch.device) -> Callable[[list[Tensor]], list[Tensor]]:
    """Load an AOTInductor package. Only single-threaded can it be captured; torch 2.7 takes no device."""
    load = torch._inductor.aoti_load_package
    wanted: dict[str, Any] = {"run_single_threaded": True, "device_index": -1 if device.index is None else device.index}
    return load(str(path), **{name: value for name, value in wanted.items() if accepts(load, name)}).loader.boxed_run


def forget_compiled(function: Callable[..., object]) -> None:
    torch._dynamo.eval_frame.remove_from_cache(function)


def trace_count() -> int:
    """Return how many graphs `torch.compile` has traced in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def recompile_limit(count: int) -> AbstractContextManager[object]:
    return torch._dynamo.config.patch(recompile_limit=count, accumulated_recompile_limit=count)


def empty_compiler_caches() -> AbstractContextManager[object]:
    from torch._inductor import utils

    return utils.fresh_cache() if hasattr(utils, "fresh_cache") else utils.fresh_inductor_cache()
