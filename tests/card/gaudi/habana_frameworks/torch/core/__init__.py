import simcard

from ..utils.internal import is_lazy


def mark_step(device_str="", sync=False):
    if is_lazy():
        simcard.note("mark_step")
        simcard.flush()
