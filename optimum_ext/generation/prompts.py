"""A processor's padded batch, split on the host into one prompt a row."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..models.base import Image, Vision
from .request import Prompt


def split(input_ids: Tensor, mask: Tensor, inputs: dict[str, Any], vision: Vision | None) -> list[Prompt]:
    """The prompts keep views of the tensors in `inputs`, which must be on the host and must not change."""
    rows = [row[keep] for row, keep in zip(input_ids, mask.bool(), strict=True)]
    if vision is None:
        return [Prompt(row.tolist()) for row in rows]
    has_images = "pixel_values" in inputs and inputs["pixel_values"].numel()
    images = deque(vision.plan(inputs) if has_images else [])
    wanted, given = sum(int((row == vision.image_token_id).sum()) for row in rows), sum(map(len, images))
    if has_images and wanted != given:
        raise InputError(
            f"The prompts hold {wanted} image tokens, but the images give {given} features. "
            "Pass the text and the images through the model's processor together."
        )
    return [_prompt(row, images, vision) for row in rows]


def _prompt(token_ids: Tensor, remaining: deque[Image], vision: Vision) -> Prompt:
    places = (token_ids == vision.image_token_id).nonzero().flatten() if remaining else torch.zeros(0)
    images: list[Image] = []
    while sum(map(len, images)) < len(places):
        images.append(remaining.popleft())
    if sum(map(len, images)) != len(places):
        raise InputError(f"A prompt's {len(places)} image tokens end in the middle of an image.")
    image_places = [own.numpy() for own in places.split(list(map(len, images)))] if images else []
    positions = vision.positions(token_ids, images)
    return Prompt(
        token_ids.tolist(),
        images,
        image_places,
        None if positions is None else positions.numpy(),
        vision.spans(token_ids),
    )
