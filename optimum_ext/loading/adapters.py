"""Load PEFT adapters and diffusers' LoRAs whole, and merge them into a model's weights.

Merged, an adapter costs no time, and can be sharded and quantized. Both libraries load the part of an adapter that
fits and pass over the rest, so each loader here checks that every weight found its layer.
"""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import diffusers
import torch
import transformers
from diffusers import DiffusionPipeline
from torch import Tensor, nn

from .. import compat, models
from ..compat.peft import LoraPair, read_loras
from ..errors import Fallback, OptimumExtError, require
from ..io import hub
from . import from_pretrained

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer

Model = TypeVar("Model", bound=nn.Module)
_ADAPTER_WEIGHT = re.compile(r"\.(lora|lokr)_.*")  # what follows a layer's path in the name of its adapter's weight
_WEIGHT_SETTINGS = {  # those of PEFT's that change the model itself, unless they are empty or have one of these values
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
    "bias": ("none",),
    "modules_to_save": (),
    "trainable_token_indices": (),
    "layer_replication": (),
}


def _read_config(name: str, token: str | None) -> "PeftConfig":
    from_pretrained.check_folder(name, "LoRA")
    with from_pretrained.reading(f"the LoRA {name}"):
        config = require("peft", "lora").PeftConfig.from_pretrained(name, token=token)
    if config.is_prompt_learning:
        raise OptimumExtError(f"The adapter {name} learns a prompt, which cannot be merged. Use a LoRA.")
    return config


def load_peft(model: nn.Module, name: str, token: str | None = None) -> "PeftModel":
    """Add a PEFT adapter from a folder or the hub to a model, unmerged. One that does not fit is refused."""
    peft, config = require("peft", "lora"), _read_config(name, token)
    with from_pretrained.reading(f"the LoRA {name}"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(adapter keys|tie_word_embeddings)")  # this module sees to both
        _check_family(config, model, name)
        config.inference_mode = True
        renames = compat.transformers.checkpoint_renames(model)
        adapted = peft.PeftModel(model, config)
        result = adapted.load_adapter(name, "default", torch_device="cpu", token=token, key_mapping=renames)
    _check_whole(name, type(model).__name__, result.unexpected_keys, result.missing_keys)
    return adapted


def read_lora(skeleton: nn.Module, name: str, token: str | None = None) -> dict[str, LoraPair]:
    """Read a PEFT adapter that is to stay apart from its model, of which `skeleton` is a copy with no weights."""
    remedy = "It can only be merged, with --lora_id."
    config = _read_config(name, token)
    for setting, harmless in _WEIGHT_SETTINGS.items():
        if (value := getattr(config, setting, None)) and value not in harmless:
            raise OptimumExtError(f"The adapter {name} changes the model's own weights, by its {setting}. {remedy}")
    load_peft(skeleton, name, token)
    try:
        pairs = read_loras(skeleton)["default"]
    except Fallback as reason:
        raise OptimumExtError(f"In the adapter {name}, {reason}. {remedy}") from None
    if not all(part.isfinite().all() for pair in pairs.values() for part in pair):
        raise OptimumExtError(f"The adapter {name} holds NaN or infinity.")
    return pairs


def merge(adapted: "PeftModel") -> nn.Module:
    """Merge an adapter into its model, and return that model, which then answers as the unmerged one did."""
    _untie_adapted_layers(adapted.get_base_model())
    with from_pretrained.reading("the adapter's merged weights"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")
        return adapted.merge_and_unload()


def merge_peft(model: Model, name: str, token: str | None = None) -> Model:
    """Load a PEFT adapter and merge it into the model."""
    merge(load_peft(model, name, token))
    return model


def _adapted_layers(model: nn.Module) -> dict[str, "BaseTunerLayer"]:
    return {path: module for path, module in model.named_modules() if hasattr(module, "get_base_layer")}


def _untie_adapted_layers(model: nn.Module) -> None:
    """Give each adapted layer its own copy of a shared weight.

    Otherwise merging into a tied output head would change the embeddings too.
    """
    uses = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    layers = [module.get_base_layer() for module in _adapted_layers(model).values()]
    tied = [layer for layer in layers if uses[id(getattr(layer, "weight", None))] > 1]
    for layer in tied:
        layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
    if tied and isinstance(model, transformers.PreTrainedModel):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _check_whole(name: str, target: str, unused: Collection[str], missing: Collection[str]) -> None:
    if unused:
        raise OptimumExtError(
            f"The LoRA {name} was made for other layers than this model has: {len(unused)} of its weights match no "
            f"layer of {target}, such as {min(unused)}."
        )
    if missing:
        raise OptimumExtError(
            f"The LoRA {name} is incomplete, or was made for other layers than this model has: it lacks "
            f"{len(missing)} weight(s), such as {min(missing)}."
        )


def _check_family(config: "PeftConfig", model: nn.Module, name: str) -> None:
    """Refuse an adapter of another family. Families share the names of their layers, and often their shapes."""
    trained_on = _base_class_name(config).removeprefix("Gaudi")  # optimum-habana's subclasses
    if trained_on not in (*dir(transformers), *dir(diffusers)):
        return  # it does not say, or names a class of its author's own
    bodies = {re.sub("(For[A-Z].*|Model)$", "Model", one) for one in (trained_on, type(model).__name__)}
    if len(bodies) > 1 and not any(bodies <= family.visions.keys() for family in models.FAMILIES):
        raise OptimumExtError(
            f"The LoRA {name} is from another family: it was trained on a {trained_on}, "
            f"and this model is a {type(model).__name__}."
        )


def _base_class_name(config: "PeftConfig") -> str:
    """Return the class that an adapter was trained on, or "" if that is unknown.

    PEFT records none for an adapter with a `task_type`. Then its base model's config tells, if that is on this machine.
    """
    if recorded := (config.auto_mapping or {}).get("base_model_class"):
        return recorded
    if not config.base_model_name_or_path:
        return ""
    try:
        base, _ = transformers.PretrainedConfig.get_config_dict(config.base_model_name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return ""
    return next(iter(base.get("architectures") or ()), "")


def merge_into_pipeline(
    pipe: DiffusionPipeline, name: str, scale: float | None = None, token: str | None = None, second: bool = False
) -> None:
    """Merge a LoRA, in any format that diffusers loads, into a pipeline's weights.

    With `second`, it goes into Wan 2.2's `transformer_2`, and not into `transformer`.
    """
    require("peft", "lora")
    with from_pretrained.reading(f"the LoRA {name}"):
        file = hub.lora_file(name, token)
        target = {"load_into_transformer_2": True} if second else {}
        pipe.load_lora_weights(str(file.parent), weight_name=file.name, **target)
        weights = _weights_in_file(pipe, file)
        replaced = _replaced_weights(pipe, weights)
        adapted = [component for component, adapters in pipe.get_list_adapters().items() if adapters]
        if not (adapted or replaced):
            raise OptimumExtError(f"The LoRA {name} has no weights for {type(pipe).__name__}.")
        given = _peft_names({key: weight for key, weight in weights.items() if key not in replaced})
        loaded = {key.replace("transformer_2.", "transformer.", 1) for key in _names_in_pipeline(pipe)}
        given_layers = {_ADAPTER_WEIGHT.sub("", key) for key in given}
        # diffusers fills some layers that a file leaves out with zeros, as in Wan's image-to-video model.
        missing = [key for key in loaded - given if "lora_" in key and _ADAPTER_WEIGHT.sub("", key) in given_layers]
        _check_whole(name, type(pipe).__name__, given - loaded, [key for key in missing if not key.endswith(".bias")])
        if adapted:  # by default, diffusers would leave out Flux's text encoder and Wan's second transformer
            pipe.fuse_lora(components=adapted, lora_scale=1.0 if scale is None else scale)
    pipe.unload_lora_weights()
    with torch.no_grad():
        for key, parameter in replaced.items():  # unloading has put the earlier ones back
            parameter.copy_(weights[key])


def _weights_in_file(pipe: DiffusionPipeline, file: Path) -> Mapping[str, Tensor]:
    options = {"unet_config": pipe.unet.config} if hasattr(pipe, "unet") else {}
    found = pipe.lora_state_dict(str(file.parent), weight_name=file.name, **options)
    return found[0] if isinstance(found, tuple) else found


def _replaced_weights(pipe: DiffusionPipeline, weights: Mapping[str, Tensor]) -> dict[str, nn.Parameter]:
    """Return the transformer's own parameters that loading a file has overwritten, such as Flux's norms."""
    transformer = getattr(pipe, "transformer", None)
    parameters = transformer.named_parameters("transformer") if transformer else ()
    return {key: value for key, value in parameters if key in weights and value.equal(weights[key].to(value))}


def _peft_names(weights: Mapping[str, Tensor]) -> set[str]:
    """Return the names of a LoRA's weights, converted to PEFT's as diffusers does in loading."""
    utils = diffusers.utils
    of_text = {key: weight for key, weight in weights.items() if key.startswith("text_encoder")}
    names = [*utils.convert_unet_state_dict_to_peft({key: weights[key] for key in weights.keys() - of_text.keys()})]
    if of_text:
        names += utils.convert_state_dict_to_peft(utils.convert_state_dict_to_diffusers(of_text))
    return {_comparable(key) for key in names if not key.endswith(".alpha")}


def _names_in_pipeline(pipe: DiffusionPipeline) -> set[str]:
    """Return the names of the adapter weights in all of a pipeline's components, as a file would have them."""
    return {
        _comparable(f"{component}.{path}.{key}".replace(f".{adapter}", ""))
        for component, adapters in pipe.get_list_adapters().items()
        for adapter in adapters
        for path, layer in _adapted_layers(getattr(pipe, component)).items()
        for key, _ in layer.named_parameters()
        if not key.startswith("base_layer.")
    }


def _comparable(name: str) -> str:
    """Return a weight's name without the parts that only some releases and formats have."""
    return name.replace(".text_model.", ".").removesuffix(".weight")
