"""T5 and UMT5, the large text encoders of Flux, SD3 and Wan. Their pipelines pad every prompt to one length."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from .. import compat
from ..backends.kernels import additive
from ..patches import origin
from ..patches.rule import Shard
from ..testing import samples
from ..testing.isolation import isolated
from .base import Denoiser, Family


def _4d_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return additive(compat.transformers.expand_mask(mask, causal=False), dtype)


@functools.cache
def takes_4d_mask(model_type: str) -> bool:
    """Say whether stock uses a 4D mask as it is. T5 does from transformers 5.0, and UMT5 only from later releases."""
    with isolated():
        encoder = samples.t5(model_type)
        token_ids = torch.tensor([[3, 4, 5]])
        mask = torch.tensor([[1, 1, 0]])
        expected = encoder(token_ids, mask).last_hidden_state
        try:
            found = encoder(token_ids, _4d_mask(mask, torch.float32)).last_hidden_state
        except (RuntimeError, ValueError, IndexError):  # it added two more axes
            return False
        return samples.error(found, expected) < 1e-5


class T5(Denoiser):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.takes_4d_mask = takes_4d_mask("umt5" if origin(module) == "UMT5EncoderModel" else "t5")

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.module.encoder.block)

    def run(self, forward: Callable[..., object], inputs: Mapping[str, Tensor]) -> object:
        mask = inputs.get("attention_mask")
        if self.takes_4d_mask and mask is not None and mask.ndim == 2:
            inputs = {**inputs, "attention_mask": _4d_mask(mask, self.module.dtype)}
        return forward(**inputs)


# T5's first block makes the position bias for all, so every block must hold the same heads.
ATTENTION_SHARD = Shard(
    ("q", "k", "v"),
    ("o",),
    head_size=lambda attention: attention.key_value_proj_dim,
    counts=lambda heads, _, size: {"n_heads": heads, "inner_dim": heads * size},
    head_tables=("relative_attention_bias",),
    all_or_none=True,
)
FEED_FORWARD_SHARD = Shard(("wi", "wi_0", "wi_1"), ("wo",), all_or_none=True)
_SHARDS = {"Attention": ATTENTION_SHARD, "DenseActDense": FEED_FORWARD_SHARD, "DenseGatedActDense": FEED_FORWARD_SHARD}

FAMILY = Family(
    shards={prefix + name: (plan,) for prefix in ("T5", "UMT5") for name, plan in _SHARDS.items()},
    text_encoders={"T5EncoderModel": T5, "UMT5EncoderModel": T5},
)
