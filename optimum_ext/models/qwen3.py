"""Qwen3: Qwen2 with a norm on queries and keys, which the shared attention applies where it finds one."""

from . import llama
from .qwen2 import Qwen2

FAMILY = llama.family("Qwen3", Qwen2)
