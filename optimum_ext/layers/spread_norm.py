"""A norm across heads that are spread over the ranks."""

import torch
from torch import Tensor, nn


class SpreadRMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, whole_width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.whole_width, self.eps = weight, whole_width, eps

    def forward(self, states: Tensor) -> Tensor:
        wide = states.float()
        squares = wide.square().sum(-1, keepdim=True)
        torch.distributed.all_reduce(squares)
        return (wide * torch.rsqrt(squares / self.whole_width + self.eps)).to(states.dtype) * self.weight
