"""Choosing each row's next token and advancing its state, all on the device."""

from typing import Any

import torch
from torch import Tensor

from .decoder import BROKEN


def _filtered(scores: Tensor, sampling: dict[str, Any]) -> Tensor:
    if "temperature" in sampling:
        scores = scores / sampling["temperature"]
    if "top_k" in sampling:
        lowest = scores.topk(min(sampling["top_k"], scores.shape[1])).values[:, -1:]
        scores = scores.masked_fill(scores < lowest, -torch.inf)
    if "top_p" in sampling:
        ascending, order = scores.sort()
        not_best = torch.arange(scores.shape[1], device=scores.device) < scores.shape[1] - 1
        cut = (ascending.softmax(1).cumsum(1) <= 1 - sampling["top_p"]) & not_best
        scores = scores.masked_fill(torch.zeros_like(cut).scatter(1, order, cut), -torch.inf)
    if "min_p" in sampling:
        chances = scores.softmax(1)
        scores = scores.masked_fill(chances < sampling["min_p"] * chances.amax(1, keepdim=True), -torch.inf)
    return scores


def choose(rows: dict[str, Any], sampling: dict[str, Any], shared: bool) -> None:
    """Turn `logits` into one more token in `answer`. With `shared`, every rank takes rank 0's draw.

    A finished row keeps its token and position, so its next step repeats the last one and changes nothing.
    """
    scores, live = rows["logits"], ~rows["done"]
    if "penalty" in sampling:
        penalty = sampling["penalty"]
        scores = torch.where(rows["seen"], torch.where(scores < 0, scores * penalty, scores / penalty), scores)
    scores = scores.masked_fill(rows["stops"] & (rows["count"] < rows["floor"])[:, None], -torch.inf)
    if sampling["do_sample"]:
        scores = _filtered(scores.masked_fill(rows["done"][:, None], 0), sampling)
        token = torch.multinomial(scores.softmax(1), 1)
        if shared:
            torch.distributed.broadcast(token, 0)
    else:
        token = scores.argmax(1, keepdim=True)

    if "penalty" in sampling:
        rows["seen"].scatter_(1, token, True)
    answer = rows["answer"]
    places = torch.arange(answer.shape[1], device=answer.device)
    written = torch.where((places == rows["count"][:, None]) & live[:, None], token, answer)
    answer.copy_(written.masked_fill((places == answer.shape[1] - 1) & rows["logits"][:, :1].isnan(), BROKEN))
    rows["count"].add_(live)
    rows["done"].logical_or_(rows["stops"].gather(1, token)[:, 0] | (rows["count"] >= rows["limit"]))
    rows["token"].copy_(torch.where(rows["done"], rows["token"], token[:, 0]))
    rows["position"].add_(~rows["done"])
