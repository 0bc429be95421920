import os

_LAZY = os.environ.get("PT_HPU_LAZY_MODE", "0") == "1"  # read once, on import


def is_lazy():
    return _LAZY
