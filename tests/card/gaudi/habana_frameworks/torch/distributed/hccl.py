"""HCCL, carried by gloo on the host."""

import os
import warnings

import simcard
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from ..hpu import graphs

LAZY_COLLECTIVES = os.environ.get("PT_HPU_ENABLE_LAZY_COLLECTIVES", "").lower() in ("1", "true")  # read on import
_library = torch.library.Library("c10d", "IMPL")
_functional_library = torch.library.Library("_c10d_functional", "IMPL")


def _through_the_host(name):
    def collective(tensors, *rest, **options):
        assert LAZY_COLLECTIVES or not getattr(graphs.current, "capturing", False), "capture needs lazy collectives"
        simcard.note(name)
        with simcard.quiet():
            copies = tree_map_only(torch.Tensor, torch.Tensor.cpu, tensors)
            _, work = getattr(torch.ops.c10d, name)(copies, *rest, **options)
            if work is not None:
                dist.Work.unbox(work).wait()
            for tensor, copy in zip(tensors, copies, strict=True):
                tensor.copy_(copy)
        return tensors, work

    return collective


def _functional(name):
    def collective(tensor, *rest):
        assert LAZY_COLLECTIVES or not getattr(graphs.current, "capturing", False), "capture needs lazy collectives"
        simcard.note(name)
        with simcard.quiet():
            operations = torch.ops._c10d_functional
            return operations.wait_tensor(getattr(operations, name)(tensor.cpu(), *rest)).to(tensor.device)

    return collective


def register():
    def create(store, rank, size, timeout):
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    dist.Backend.register_backend("hccl", create, devices=["cpu", "hpu"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing torch's kernels, which is the point
        for name in ("allreduce_", "broadcast_"):
            _library.impl(name, _through_the_host(name), "PrivateUse1", allow_override=True)
        for name in ("all_to_all_single", "all_gather_into_tensor"):
            _functional_library.impl(name, _functional(name), "PrivateUse1", allow_override=True)
