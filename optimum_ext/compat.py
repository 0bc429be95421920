"""Every difference between the supported versions of transformers and diffusers."""

import importlib.util
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel, masking_utils
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.models.clip.modeling_clip import CLIPAttention, CLIPEncoderLayer
from transformers.models.llama.modeling_llama import LlamaAttention

# Their `forward` is generated, so there is no telling whose code it runs.
OPAQUE_MODULES = (torch.jit.ScriptModule, torch.fx.GraphModule)
GLOBAL_HOOKS = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)

_collector: Any = None
if importlib.util.find_spec("transformers.utils.output_capturing"):
    _collector = importlib.import_module("transformers.utils.output_capturing")._active_collector


def accepts(function: Any, name: str) -> bool:
    return name in inspect.signature(function).parameters


CACHE_KEYWORD = "cache" if accepts(GenerateDecoderOnlyOutput, "cache") else "past_key_values"
_DEFAULTS_ARE_NONE = GenerationConfig().max_length is None
_CLIP_TAKES_TWO_MASKS = accepts(CLIPEncoderLayer.forward, "causal_attention_mask")
_ENCODERS_TAKE_READY_MASKS = hasattr(masking_utils, "create_bidirectional_mask") and not _CLIP_TAKES_TWO_MASKS


def dtype_keyword(loader: Any, dtype: torch.dtype | str) -> dict[str, Any]:
    """The keyword that tells `loader.from_pretrained` which dtype to load."""
    renamed = loader.__module__.startswith("transformers") and hasattr(PretrainedConfig(), "dtype")
    return {"dtype" if renamed else "torch_dtype": dtype}


def stored_dtype(config: PretrainedConfig) -> torch.dtype | None:
    return config.dtype if hasattr(PretrainedConfig(), "dtype") else config.torch_dtype


def wants_attention_weights(attention: CLIPAttention | LlamaAttention, keywords: dict[str, Any]) -> bool:
    # transformers 5 gathers the weights with hooks, and some towers do not pass the keyword down.
    if _collector is not None and not torch.compiler.is_compiling():
        return "attentions" in (_collector.get() or ())
    return bool(keywords.get("output_attentions", attention.config.output_attentions))


def update_cache(
    key: Tensor, value: Tensor, layer: int, rotary: tuple[Tensor, Tensor], keywords: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Add to the stock cache among an attention layer's keywords, if there is one."""
    for name in ("cache", "past_key_values", "past_key_value"):
        cache = keywords.get(name)
        if cache is None:
            continue
        if name == "cache":
            return cache.update(key, value, layer, kwargs={k: v for k, v in keywords.items() if k != name})
        extras = {"cos": rotary[0], "sin": rotary[1], "cache_position": keywords.get("cache_position")}
        return cache.update(key, value, layer, extras)
    return key, value


def tower_body(tower: nn.Module) -> nn.Module:
    """The module that holds a vision tower's `embeddings` and `encoder`."""
    return getattr(tower, "vision_model", tower)


def run_encoder_layer(layer: nn.Module, hidden: Tensor, mask: Tensor | None) -> Tensor:
    two_masks = _CLIP_TAKES_TWO_MASKS and "CLIP" in type(layer).__name__
    output = layer(hidden, mask, None) if two_masks else layer(hidden, mask)
    return output[0] if isinstance(output, tuple) else output


def text_tower_mask(mask: Tensor, causal: bool) -> Tensor:
    """A [B, L] padding mask in a form that a text tower will use without reading it on the host."""
    if not _ENCODERS_TAKE_READY_MASKS:
        return mask
    keep = mask.bool()[:, None, None, :]
    if causal:
        places = torch.arange(mask.shape[1], device=mask.device)
        keep = keep & (places[None, :] <= places[:, None])
    return keep


def set_max_length(
    model: PreTrainedModel, config: GenerationConfig, keywords: dict[str, Any], input_ids: Tensor
) -> None:
    """Have stock work out `max_length` and `min_length`. transformers 4 cannot tell a config's 20 from its default."""
    configs = [one for one in (keywords.get("generation_config"), model.generation_config) if one]
    in_config = _DEFAULTS_ARE_NONE and any(one.max_length is not None for one in configs)
    is_default = keywords.get("max_length") is None and not in_config
    model._prepare_generated_length(
        generation_config=config,
        has_default_max_length=is_default or config.max_new_tokens is not None,
        has_default_min_length=True,
        model_input_name="input_ids",
        input_ids_length=input_ids.shape[1],
        inputs_tensor=input_ids,
    )


def pooled(features: Any) -> Tensor:
    """The tensor in what `get_text_features` or `get_image_features` returned."""
    return features if isinstance(features, Tensor) else features.pooler_output


def load_package(path: Path, device: torch.device) -> Callable[[list[Tensor]], list[Tensor]]:
    """An AOTInductor package's entry point. Only single-threaded can it be captured; torch 2.7 takes no device."""
    load = torch._inductor.aoti_load_package
    wanted: dict[str, Any] = {"run_single_threaded": True, "device_index": -1 if device.index is None else device.index}
    return load(str(path), **{name: value for name, value in wanted.items() if accepts(load, name)}).loader.boxed_run


def forget_compiled(function: Callable[..., Any]) -> None:
    torch._dynamo.eval_frame.remove_from_cache(function)


def recompile_limit(count: int) -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=count, accumulated_recompile_limit=count)


def empty_compiler_caches() -> AbstractContextManager[Any]:
    from torch._inductor import utils

    return utils.fresh_cache() if hasattr(utils, "fresh_cache") else utils.fresh_inductor_cache()
