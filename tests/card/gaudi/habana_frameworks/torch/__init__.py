import simcard
import torch

from . import core, hpu, utils
from .distributed import hccl
from .hpex import fp8

simcard.install("hpu", hpu)
hccl.register()
core.hpu = hpu


def _compile(graph, example_inputs, **options):
    assert not utils.internal.is_lazy(), "torch.compile needs PT_HPU_LAZY_MODE=0"
    simcard.note("compile")
    return graph.forward


torch._dynamo.register_backend(_compile, name="hpu_backend")
__all__ = ["core", "fp8", "hpu", "utils"]
