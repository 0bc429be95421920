"""A `generate` call, read on the host into one request for each row."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from .. import compat
from ..compat import Module
from ..errors import OptimumExtError, Uncovered
from . import images
from .images import Image

INPUTS = ("input_ids", "attention_mask", "pixel_values", "pixel_attention_mask", "image_sizes", "batch_num_images")
_UNCOVERED_SETTINGS = (
    "return_dict_in_generate",
    "max_time",
    "stop_strings",
    "token_healing",
    "output_attentions",
    "output_hidden_states",
)
# Stock's logits processors that `sampling.choose` stands in for, with the attribute that each contributes.
_PROCESSORS = {
    "RepetitionPenaltyLogitsProcessor": "penalty",
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
    "MinLengthLogitsProcessor": None,
    "MinNewTokensLengthLogitsProcessor": None,
}


@dataclass
class Request:
    ids: Tensor  # [length], without padding
    images: list[Image]
    image_places: Tensor  # which of `ids` the images fill, in order
    limit: int  # most new tokens
    floor: int  # fewest
    stops: list[int]
    penalized: Tensor  # the ids that a repetition penalty counts from the start
    tokens: list[int] = field(default_factory=list)  # the answer, as far as the host has read it
    era: int | None = None  # that of the weights that filled its row; None if the row is not fit to reuse

    @property
    def finished(self) -> bool:
        return len(self.tokens) >= self.limit or (bool(self.tokens) and self.tokens[-1] in self.stops)

    @functools.cached_property
    def finite(self) -> bool:
        return all(tile.pixels.sum().isfinite() for image in self.images for tile in image.tiles)

    @functools.cached_property
    def content(self) -> Tensor:
        """`ids`, with each image's key in place of its placeholders."""
        keys = [image.key for image in self.images for _ in range(len(image.index))]
        return self.ids.index_put((self.image_places,), torch.tensor(keys, dtype=torch.long))


@dataclass
class Call:
    input_ids: Tensor  # as given, on the host
    requests: list[Request]
    sampling: dict[str, Any]
    pad: int


def read(model: Module, body: Module | None, kwargs: dict[str, Any], ignore_eos: bool = False) -> Call:
    """`body` is the module that holds the vision tower, if there is one. Raises `Uncovered` for the stock loop."""
    kwargs = {name: value for name, value in kwargs.items() if value is not None or name.endswith("_token_id")}
    named_length = compat.names_max_length(model, kwargs)
    config, inputs = model._prepare_generation_config(kwargs.pop("generation_config", None), **kwargs)
    _check_covered(config, inputs, INPUTS if body is not None else INPUTS[:2])
    ids = inputs["input_ids"].cpu().long()
    if ids.ndim != 2 or not ids.numel():
        raise OptimumExtError(f"input_ids must be [rows, tokens] and not empty, but its shape is {list(ids.shape)}.")
    vocabulary = model.config.get_text_config().vocab_size
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise OptimumExtError(f"input_ids must lie between 0 and {vocabulary - 1}. Use this model's own processor.")
    model._prepare_special_tokens(config, True, device="cpu")
    mask = inputs.get("attention_mask")
    mask = model._prepare_attention_mask_for_generation(ids, config, {}) if mask is None else mask.cpu()
    if mask.shape != ids.shape or not mask.any(1).all():
        raise OptimumExtError("attention_mask must have the shape of input_ids, and keep a token in every row.")

    width = ids.shape[1]
    limit, floor = _lengths(config, width, named_length)
    sampling, ignored = _sampling(model, config, ids, mask)
    stops = [] if ignore_eos or config._eos_token_tensor is None else config._eos_token_tensor.tolist()
    image_token = model.config.image_token_id if body is not None else -1
    found = images.find(body, inputs) if body is not None else []
    wanted, given = int(((ids == image_token) & mask.bool()).sum()), sum(len(image.index) for image in found)
    if found and wanted != given:
        raise OptimumExtError(
            f"The prompts hold {wanted} image tokens, but the images give {given} features. "
            "Pass the text and the images through the model's processor together."
        )
    requests = []
    for row, keep, skip in zip(ids, mask.bool(), ignored, strict=True):
        places = (row[keep] == image_token).nonzero().flatten() if found else torch.zeros(0, dtype=torch.long)
        own: list[Image] = []
        while sum(len(image.index) for image in own) < len(places):
            own.append(found.pop(0))
        if sum(len(image.index) for image in own) != len(places):
            raise OptimumExtError(f"A prompt's {len(places)} image tokens end in the middle of an image.")
        requests.append(Request(row[keep], own, places, limit, floor, stops, row[skip:]))
    return Call(ids, requests, sampling, 0 if config._pad_token_tensor is None else int(config._pad_token_tensor))


def _check_covered(config: Any, inputs: dict[str, Any], known: tuple[str, ...]) -> None:
    mode = config.get_generation_mode().value
    if mode not in ("greedy_search", "sample"):
        raise Uncovered(f"it asks for {mode.replace('_', ' ')}")
    asked = [name for name in _UNCOVERED_SETTINGS if getattr(config, name, None)]
    asked += ["num_return_sequences"] if (config.num_return_sequences or 1) > 1 else []
    asked += ["cache_implementation"] if config.cache_implementation not in (None, "static", "dynamic") else []
    asked += [name for name in inputs if name not in known]
    if asked:
        raise Uncovered(f"it passes {', '.join(asked)}")
    if "input_ids" not in inputs:
        raise Uncovered("it has no input_ids")


def _lengths(config: Any, width: int, named_max_length: bool) -> tuple[int, int]:
    """The most and the fewest new tokens. Stock counts `max_length` and `min_length` from the padded width."""
    limit = config.max_new_tokens
    if limit is None:
        default = not named_max_length and config.max_length == 20  # which stock reads as 20 new tokens
        limit = config.max_length if default else config.max_length - width
    if limit < 1:
        raise OptimumExtError(f"There is no room for a new token after {width}. Pass a positive max_new_tokens.")
    return limit, (config.min_length or 0) - width if config.min_new_tokens is None else config.min_new_tokens


def _sampling(model: Module, config: Any, ids: Tensor, mask: Tensor) -> tuple[dict[str, Any], list[int]]:
    """Read the settings off the processors that stock would use, and how many leading ids the penalty ignores."""
    processors = model._get_logits_processor(
        generation_config=config,
        input_ids_seq_length=ids.shape[1],
        encoder_input_ids=ids,
        logits_processor=LogitsProcessorList(),
        device="cpu",
        model_kwargs={"attention_mask": mask},
    )
    sampling: dict[str, Any] = {"do_sample": bool(config.do_sample)}
    ignored = [0] * len(ids)
    for processor in processors:
        name = type(processor).__name__
        if name not in _PROCESSORS:
            raise Uncovered(f"it needs {name}")
        if setting := _PROCESSORS[name]:
            value = getattr(processor, setting)  # as a tensor where it can be, so that a new value needs no new graph
            sampling[setting] = value if setting == "top_k" else torch.tensor(float(value))
        if isinstance(skip := getattr(processor, "prompt_ignore_length", None), Tensor):
            ignored = skip.tolist()
    return sampling, ignored
