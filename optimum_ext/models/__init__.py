"""The supported families. Each has one file, which defines `FAMILY` and is found by listing this folder."""

import importlib
import pkgutil
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import TypeVar

from torch import nn
from transformers import PreTrainedModel

from .. import compat
from ..errors import Fallback
from ..patches import Rules, origin, weight_formats
from .base import Decoder, Denoiser, Family, Tower, Vision, attention_processors
from .base.unrecognised import StockDenoiser, StockTower, stock_rule

T = TypeVar("T")

FAMILIES: list[Family] = [
    importlib.import_module(f".{file.name}", __name__).FAMILY
    for file in pkgutil.iter_modules(__path__)
    if not file.ispkg
]


def _merged(table_of: Callable[[Family], Mapping[str, T]]) -> dict[str, T]:
    """Merge one table of every family."""
    return dict(ChainMap(*(dict(table_of(family)) for family in FAMILIES)))


_RULES = _merged(lambda family: family.rules)
RULES = Rules(_RULES, ", ".join(name for family in FAMILIES for name in family.names))
SHARDS = _merged(lambda family: family.shards)
TEXT_TOWERS = _merged(lambda family: family.text_towers)
CAPTIONS = _merged(lambda family: family.captions)
PIPELINES = {name: spec.with_usual_classes(name) for name, spec in _merged(lambda family: family.pipelines).items()}
_DECODERS = _merged(lambda family: family.decoders)
_VISIONS = _merged(lambda family: family.visions)
_TOWERS = _merged(lambda family: family.towers)
_DENOISERS = _merged(lambda family: family.denoisers)
_TEXT_ENCODERS = _merged(lambda family: family.text_encoders)
attention_processors.FORWARDS |= _merged(lambda family: family.processors)

UNRECOGNISED: dict[str, str] = {}  # for each class that does not behave as its family expects, the reason


def mark_unrecognised(class_name: str, reason: str) -> None:
    """Send every model that holds this class to the stock path. A layer of this class keeps stock's `forward`."""
    UNRECOGNISED.setdefault(class_name, reason)
    if class_name in _RULES:
        _RULES[class_name] = stock_rule(_RULES[class_name], UNRECOGNISED[class_name])


def unrecognised_reason(model: nn.Module, layers_only: bool = False) -> str | None:
    """Return the reason for the earliest marked class in a model, if it holds one."""
    classes = set(map(origin, model.modules())) if UNRECOGNISED else set()
    if layers_only:
        classes &= _RULES.keys()
    return next((reason for name, reason in UNRECOGNISED.items() if name in classes), None)


def tower_of(module: nn.Module) -> Tower | None:
    """Describe a module as a tower, if it is a supported one and not a wrapper around one."""
    tower_class = _TOWERS.get(origin(module))
    if tower_class is None or compat.transformers.tower_body(module) is not module or not hasattr(module, "encoder"):
        return None
    if reason := unrecognised_reason(module):
        return StockTower(module, reason)
    return tower_class(module)


def is_denoiser(module: nn.Module) -> bool:
    return origin(module) in _DENOISERS


def is_text_encoder(module: nn.Module) -> bool:
    return origin(module) in _TEXT_ENCODERS


def denoiser_of(module: nn.Module) -> Denoiser:
    """Describe a denoiser, or a pipeline's text encoder."""
    if reason := unrecognised_reason(module):
        return StockDenoiser(module, reason)
    return (_DENOISERS | _TEXT_ENCODERS)[origin(module)](module)


def step_caches_of(class_name: str) -> tuple[str, ...]:
    """Return the kinds of step cache that a denoiser class runs in graphs."""
    return _DENOISERS.get(class_name, Denoiser).step_caches


def pipeline_family(class_name: str) -> str | None:
    """Return the key in `PIPELINES` of a supported pipeline class."""
    for name, spec in PIPELINES.items():
        if class_name in (*spec.classes.values(), *spec.controlnet_classes.values()):
            return name
    return None


def vision_of(model: nn.Module) -> Vision | None:
    """Describe a model's vision encoder, if it has a supported one."""
    body = getattr(model, "model", model)
    vision_class = _VISIONS.get(origin(body))
    return vision_class(body) if vision_class else None


def split(model: PreTrainedModel) -> tuple[Decoder, Vision | None]:
    """Describe a generating model's decoder and vision encoder. Raises `Fallback` if the engine cannot run it."""
    if not origin(model) or not hasattr(model, "model"):
        raise Fallback("it is not a stock model of a supported family")
    if reason := unrecognised_reason(model) or weight_formats.fallback_reason(model):
        raise Fallback(reason)
    vision = vision_of(model)
    if vision is None and hasattr(model.config, "vision_config"):
        raise Fallback(f"{type(model.model).__name__} is not a supported vision-language model")
    text = vision.text if vision else model.model
    if origin(text) not in _DECODERS:
        raise Fallback(f"its decoder is a {type(text).__name__}")
    decoder = _DECODERS[origin(text)](model, text)
    if not decoder.attentions:
        raise Fallback("it has no attention layer")
    if not all(map(RULES.find, decoder.attentions)):
        raise Fallback("its attention layers are not stock")
    return decoder, vision
