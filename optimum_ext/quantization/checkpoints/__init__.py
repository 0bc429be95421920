"""Models that were saved quantized: taking over the formats that the fast path knows, and leaving the rest to stock."""

import re
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ... import backends, patches
from ...attached import Attached
from ...backends import fp8
from ...compat.compressed_tensors import remove_offloading
from ...errors import OptimumExtError
from ...layers.fp8_weights import Fp8Module, Fp8Weight, frozen
from ...layers.quantized_linear import Fp8Linear, RoundingLinear
from ...models.base.fp8_experts import Fp8Experts
from ...patches import record, weight_formats
from . import formats
from .formats import StoredLayer

# The libraries cast a layer's inputs to the dtype of these layers' weights.
SETS_DTYPE = re.compile(
    r"(patch_embedding|patch_embeddings\.projection|patch_conv|patch_embedder\.input_proj"
    r"|\.time_embedder\.linear_\d|t_embedder\.mlp\.0)$"
)


@dataclass
class Checkpoint:
    """What became of a model's quantized layers."""

    library: str
    formats: list[str] = field(default_factory=list)
    in_fp8: list[str] = field(default_factory=list)
    unpacked: dict[str, str] = field(default_factory=dict)  # layer: why
    rounding: list[str] = field(default_factory=list)  # the layers that round their inputs, as stock does
    extra_bytes: int = 0  # that the unpacked layers take, beyond what they take in the checkpoint
    why_unknown: str | None = None  # if it was left to its library

    @property
    def has_own_layers(self) -> bool:
        return bool(self.in_fp8 or self.rounding)

    def __str__(self) -> str:
        if self.why_unknown:
            return f"{self.library}, which runs as in stock because {self.why_unknown}"
        name = f"{self.library} ({', '.join(self.formats)})" if self.library != "fp8" else "block FP8"
        outcomes = [f"{len(self.in_fp8)} layers stay in FP8"] if self.in_fp8 else []
        if self.unpacked:
            outcomes.append(
                f"{len(self.unpacked)} layers are unpacked, which takes {self.extra_bytes / 2**20:,.1f} MiB more"
            )
        return f"{name}: {'; '.join(outcomes)}"


_CHECKPOINT = Attached[Checkpoint]("checkpoint")


def of(model: nn.Module) -> Checkpoint | None:
    return _CHECKPOINT.get(model)


def check(target: patches.Target, has_quant_config: bool, ranks: int) -> None:
    """Refuse what cannot be done to a quantized checkpoint, before anything is changed."""
    for model in patches.main_models(target).values() if has_quant_config else ():
        if name := weight_formats.foreign_format(model) or ((checkpoint := of(model)) and checkpoint.library):
            raise OptimumExtError(
                f"{type(model).__name__} is quantized already, with {name}, and takes no quant_config. "
                "Unset QUANT_CONFIG: an FP8 checkpoint needs no measurements."
            )
    for model in patches.components(target).values() if ranks > 1 else ():
        if (name := weight_formats.foreign_format(model)) and (reason := formats.why_unknown(model)):
            raise OptimumExtError(
                f"Cannot shard {type(model).__name__}: it is quantized with {name}, and {reason}. Run it on one rank."
            )


def check_unpatch(target: patches.Target) -> None:
    for _, module in patches.named_modules(target):
        if (checkpoint := of(module)) and checkpoint.has_own_layers:
            raise OptimumExtError("Cannot unpatch a model whose quantized layers were replaced. Load it again instead.")


def fixed_dtype(target: patches.Target) -> torch.dtype | None:
    """Return the dtype of a model whose weights are left to their library. Nothing can cast those."""
    for model in patches.components(target).values():
        if weight_formats.foreign_format(model) and formats.why_unknown(model):
            return next((weight.dtype for weight in model.parameters() if weight.dtype in formats.WIDE_FLOATS), None)
    return None


def convert(model: nn.Module, dtype: torch.dtype, device: torch.device | None = None) -> None:
    """Take over a model's quantized layers, if it has any. FP8 stays packed if `device` multiplies in it.

    Call `fit` before the model moves to that device.
    """
    library = weight_formats.foreign_format(model)
    if library is None:
        return
    remove_offloading(model)
    checkpoint = Checkpoint(library, why_unknown=formats.why_unknown(model))
    _CHECKPOINT.set(model, checkpoint)
    largest = fp8.largest_value(device) if device else None
    if checkpoint.why_unknown:
        _leave_to_library(model, checkpoint, dtype, largest)
        return
    first = next(module for module in model.modules() if module._parameters)  # whose dtype is the model's
    for name, module in list(model.named_modules()):
        if not formats.is_quantized(module):
            continue
        layer = formats.take(module, dtype)
        if layer.format not in checkpoint.formats:
            checkpoint.formats.append(layer.format)
        if layer.rounding.format:
            checkpoint.rounding.append(name)
        sets_dtype = module is first or bool(SETS_DTYPE.search(name))
        if reason := _why_unpacked(layer, largest, dtype, sets_dtype):
            checkpoint.unpacked[name] = reason
            checkpoint.extra_bytes += _unpack(module, layer, dtype) - layer.nbytes
        else:
            assert largest is not None
            checkpoint.in_fp8.append(name)
            _keep_in_fp8(module, layer, largest)
    formats.forget_quantizer(model)
    if checkpoint.has_own_layers and hasattr(type(model), "save_pretrained"):
        record.override(model, "save_pretrained", _refuse_to_save)


def _leave_to_library(model: nn.Module, checkpoint: Checkpoint, dtype: torch.dtype, largest: float | None) -> None:
    if largest and largest < fp8.E4M3_MAX and formats.casts_to_fp8(model):
        raise OptimumExtError(
            f"Cannot run {type(model).__name__} on this card. Only {checkpoint.library} can run it, because "
            f"{checkpoint.why_unknown}, and that rounds inputs to FP8 values which the card lacks."
        )
    for module in model.modules():
        if formats.FP8_STACKS.get(module):
            _unpack(module, formats.take(module, dtype), dtype)
    formats.unpack_as_stock(model)


def fit(model: nn.Module, device: torch.device) -> None:
    """Rescale the FP8 weights for the device, and prepare that. It copies them, so a rank first takes its share."""
    layers = [module for module in model.modules() if isinstance(module, Fp8Module)]
    if layers:
        backends.of(device).device.before_fp8()
    for layer in layers:
        layer.fit()


def _why_unpacked(layer: StoredLayer, largest: float | None, dtype: torch.dtype, sets_dtype: bool) -> str | None:
    if not all(isinstance(weight, Fp8Weight) for weight in layer.weights.values()):
        return "there is no product for its format"
    if largest is None:
        return "only Gaudi2 and Gaudi3 multiply in FP8, and only with no adapter to merge or train"
    if not fp8.takes(dtype):
        return f"the FP8 product does not take {dtype}"
    return "the library casts inputs to its dtype" if sets_dtype else None


def _unpack(module: nn.Module, layer: StoredLayer, dtype: torch.dtype) -> int:
    """Give a module ordinary weights, and return their size."""
    nbytes = 0
    if isinstance(module, nn.Linear):
        module.__class__ = RoundingLinear if layer.rounding.format else nn.Linear  # so hooks and adapters stay on it
    for name, stored in layer.weights.items():
        weight: Tensor = stored.unpacked(dtype) if isinstance(stored, Fp8Weight) else stored
        setattr(module, name, frozen(weight))
        nbytes += weight.nbytes
    if isinstance(module, RoundingLinear):
        module.set_rounding(layer.rounding)
    return nbytes


def _keep_in_fp8(module: nn.Module, layer: StoredLayer, largest: float) -> None:
    record.undo(module)
    module.__class__ = Fp8Linear if isinstance(module, nn.Linear) else Fp8Experts
    assert isinstance(module, Fp8Module)
    module.hold({name: weight for name, weight in layer.weights.items() if isinstance(weight, Fp8Weight)}, largest)
    if isinstance(module, Fp8Linear):
        module.set_rounding(layer.rounding)


def _refuse_to_save(model: nn.Module, *args: object, **kwargs: object) -> None:
    raise OptimumExtError(
        f"Cannot save {type(model).__name__}: its quantized layers are no longer in the checkpoint's format. "
        "Its weights are unchanged, so copy the checkpoint's own folder."
    )
