"""How a family describes its layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..compat.renames import renamed_keywords


@renamed_keywords(obstacle="fallback_reason")
@dataclass(frozen=True)
class Rule:
    """What to do with one class of layer. `fallback_reason` says why a layer cannot take the new `forward` just now."""

    forward: Callable[..., Any]
    attention: bool = True
    fallback_reason: Callable[[Any], str | None] = lambda module: None
    fusable: Callable[[Any], bool] = lambda module: True  # whether a fused kernel can compute its attention
    fp32_scores: bool = False  # whether its attention scores are too large for a bf16 softmax
    avoids_wide_types: bool = False  # whether stock needs float64 or complex numbers here, and this does not
    suffices: bool = False  # whether a model with no attention to patch is supported for this layer's sake


def foreign_masks(attention: Any) -> str | None:
    """transformers builds each kernel its own kind of mask; `attend` reads those of sdpa and eager."""
    kernel = attention.config._attn_implementation
    return None if kernel in (None, "sdpa", "eager") else f"it uses {kernel}; load it with attn_implementation='sdpa'"


@renamed_keywords(obstacle="fallback_reason")
@dataclass(frozen=True)
class Shard:
    """How to split the module at `at`: `columns` and `keys` by output, then `rows` by input, with an all-reduce.

    A path that leads to None is passed over.
    """

    columns: tuple[str, ...]
    rows: tuple[str, ...]  # joint attention has one for each of its two outputs
    keys: tuple[str, ...] = ()  # projections that may have fewer heads than the queries
    norms: tuple[str, ...] = ()  # of the columns' outputs; one that spans all heads is cut too
    at: str = ""
    heads: Callable[[Any], int] | None = None  # if the first of `rows` takes more than these
    head_size: Callable[[Any], int] = lambda module: 1
    counts: Callable[[int, int, int], dict[str, int]] = lambda heads, kv_heads, size: {}  # attributes to update
    fallback_reason: Callable[[Any], str | None] = lambda module: None
    kv_heads: Callable[[Any], int] | None = None  # if `keys` do not tell
    # For layers and parameters that are laid out in some other way: which outputs go with these heads and key heads.
    outputs: Callable[[Any, range, range], Mapping[str, Sequence[int]]] = lambda module, heads, kv_heads: {}
    derived_sizes: Callable[[Any], dict[str, int]] = lambda module: {}  # attributes that follow from `counts`
    head_tables: tuple[str, ...] = ()  # embeddings with a column for each head
    all_or_none: bool = False  # whether one layer that cannot be split, such as an adapter's, keeps its model whole
