"""What the seam offers beyond the families: rotary positions apart from cache slots, and spans that see both ways."""

import pytest
import torch
from helpers import optimized

import optimum_ext
from optimum_ext import models
from optimum_ext.doctor import samples
from optimum_ext.models.llava import Llava

pytestmark = pytest.mark.on("cpu", "gaudi-lazy", "cuda")


def positions_of(token_ids):
    """An image's tokens all have one position."""
    is_image = token_ids == samples.IMAGE_TOKEN
    return (~(is_image & is_image.roll(1))).cumsum(0) - 1


def span_of(token_ids):
    places = (token_ids == samples.IMAGE_TOKEN).nonzero()
    return range(int(places[0]), int(places[-1]) + 1)


class Invented(Llava):
    has_spans = True

    def positions(self, token_ids, images):
        return positions_of(token_ids)[None]

    def spans(self, token_ids):
        return [span_of(token_ids)]


def by_whole_passes(stock, token_ids, pixels, steps):
    span, logits = span_of(token_ids), []
    for _ in range(steps):
        keep = torch.ones(len(token_ids), len(token_ids), dtype=torch.bool).tril()
        keep[span.start : span.stop, span.start : span.stop] = True
        mask, positions = torch.zeros(keep.shape).masked_fill(~keep, -torch.inf), positions_of(token_ids)[None]
        output = stock(token_ids[None], pixels, attention_mask=mask[None, None], position_ids=positions)
        logits.append(output.logits[0, -1])
        token_ids = torch.cat([token_ids, logits[-1].argmax()[None]])
    return torch.stack(logits)


@pytest.mark.parametrize("before", [3, 120])  # on a card, the second puts the image across a chunk's end
def test_spans_and_positions_through_chunks_and_the_prefix_cache(before, device, monkeypatch):
    monkeypatch.setitem(models._VISIONS, "LlavaModel", Invented)
    stock, pixels = samples.vlm("llava"), torch.linspace(-1, 1, 768).view(1, 3, 16, 16)
    fast = optimized(stock, device)
    for question in ([5, 6, 7], [5, 9]):
        ids = torch.tensor([3 + n % 90 for n in range(before)] + [samples.IMAGE_TOKEN] * 16 + question)
        asked = {"max_new_tokens": 3, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
        ours = torch.cat(fast.generate(ids[None], pixel_values=pixels, **asked).logits)
        assert samples.error(ours, by_whole_passes(stock, ids, pixels, 3)) < 1e-5
    assert optimum_ext.report(fast).tokens_reused == before + 16 + 1
