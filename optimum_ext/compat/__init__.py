"""Differences between library releases, and every use of a library's private names: one file for each library.

What differs for a single family of models is in that family's file.
"""

from . import diffusers, diffusers_caches, torch, transformers
from .signatures import accepts, defining_module, mentions

__all__ = ["accepts", "defining_module", "diffusers", "diffusers_caches", "mentions", "torch", "transformers"]
