from . import internal

__all__ = ["internal"]
