"""`torch.hpu`. Like the real one, it has no `empty_cache`, and graphs in lazy mode only."""

import contextlib

from ..utils.internal import is_lazy
from . import graphs

if is_lazy():
    HPUGraph = graphs.HPUGraph


class Stream:
    pass


@contextlib.contextmanager
def stream(chosen):
    previous, graphs.current.stream = getattr(graphs.current, "stream", None), chosen
    try:
        yield
    finally:
        graphs.current.stream = previous


def get_device_name(device=None):
    return "GAUDI2"
