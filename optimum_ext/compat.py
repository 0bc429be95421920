"""Every difference between the supported versions of transformers and diffusers."""

import functools
import importlib.util
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel, masking_utils
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.clip.modeling_clip import CLIPEncoderLayer
from transformers.utils import is_torchvision_available

# Their `forward` is generated, so there is no telling whose code it runs.
OPAQUE_MODULES = (torch.jit.ScriptModule, torch.fx.GraphModule)
GLOBAL_HOOKS = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)

_collector: Any = None
if importlib.util.find_spec("transformers.utils.output_capturing"):
    _collector = importlib.import_module("transformers.utils.output_capturing")._active_collector


_vision_utils: Any = None
if importlib.util.find_spec("transformers.vision_utils"):
    _vision_utils = importlib.import_module("transformers.vision_utils")
RESAMPLES_POSITIONS = hasattr(_vision_utils, "get_vision_interpolation_indices_and_weights")


def accepts(function: Any, name: str) -> bool:
    return name in inspect.signature(function).parameters


@functools.cache
def mentions(function: Callable[..., Any], name: str) -> bool:
    """Whether a function reads an attribute: some versions of a model obey a setting that others pass over."""
    code = inspect.unwrap(function).__code__
    return name in (*code.co_names, *code.co_consts)


CACHE_KEYWORD = "cache" if accepts(GenerateDecoderOnlyOutput, "cache") else "past_key_values"
_DEFAULTS_ARE_NONE = GenerationConfig().max_length is None
_CLIP_TAKES_TWO_MASKS = accepts(CLIPEncoderLayer.forward, "causal_attention_mask")
_ENCODERS_TAKE_READY_MASKS = hasattr(masking_utils, "create_bidirectional_mask") and not _CLIP_TAKES_TWO_MASKS


def dtype_keyword(loader: Any, dtype: torch.dtype | str) -> dict[str, Any]:
    """The keyword that tells `loader.from_pretrained` which dtype to load."""
    if loader.__module__.startswith("transformers"):
        renamed = hasattr(PretrainedConfig(), "dtype")
    else:
        renamed = hasattr(importlib.import_module("diffusers.utils.deprecation_utils"), "_resolve_dtype")
    return {"dtype" if renamed else "torch_dtype": dtype}


def stored_dtype(config: PretrainedConfig) -> torch.dtype | None:
    return config.dtype if hasattr(PretrainedConfig(), "dtype") else config.torch_dtype


def wants_attention_weights(attention: Any, keywords: dict[str, Any]) -> bool:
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
    return hidden_states(layer(hidden, mask, None) if two_masks else layer(hidden, mask))


def hidden_states(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    """What a layer returned. In transformers 4, some return a tuple."""
    return output[0] if isinstance(output, tuple) else output


def rope_types(rotary: Any) -> list[str]:
    """transformers 5 can have one for each type of layer."""
    return list(rotary.rope_type.values()) if isinstance(rotary.rope_type, dict) else [rotary.rope_type]


def gemma3_tables(text: PreTrainedModel, hidden: Tensor, positions: Tensor, layer_type: str) -> tuple[Tensor, Tensor]:
    if not hasattr(text, "rotary_emb_local"):
        return text.rotary_emb(hidden, positions, layer_type)
    return (text.rotary_emb_local if layer_type == "sliding_attention" else text.rotary_emb)(hidden, positions)


def gemma3_table_keywords(text: PreTrainedModel) -> tuple[str, ...]:
    """Under which names a layer takes its rotary tables."""
    takes_both = hasattr(text, "rotary_emb_local")
    return ("position_embeddings_global", "position_embeddings_local") if takes_both else ("position_embeddings",)


def qwen_merged_axes(attention: Any, table: Tensor) -> Tensor:
    """transformers 4 has a whole rotary table for each axis, and leaves it to attention to take a section of each."""
    if table.ndim == 3:
        return table
    sections = table.split(attention.rope_scaling["mrope_section"] * 2, -1)
    return torch.cat([section[number % 3] for number, section in enumerate(sections)], -1)


def qwen_prompt_positions(
    body: PreTrainedModel, token_ids: Tensor, marks: Tensor | None, grids: Tensor
) -> Tensor | None:
    """[3, tokens]. transformers 5 counts plainly unless it is told which tokens are an image's."""
    if not accepts(body.get_rope_index, "mm_token_type_ids"):
        return body.get_rope_index(token_ids[None], image_grid_thw=grids)[0][:, 0]
    return None if marks is None else body.get_rope_index(token_ids[None], marks[None], image_grid_thw=grids)[0][:, 0]


def qwen_patch_positions(tower: PreTrainedModel, grid: Tensor) -> Tensor:
    """[patches, 2], on the host."""
    if hasattr(tower, "rotary_emb"):
        return _vision_utils.get_vision_position_ids(grid, tower.spatial_merge_size)
    stand_in = SimpleNamespace(  # whose table holds the positions themselves
        spatial_merge_size=tower.spatial_merge_size, rotary_pos_emb=lambda count: torch.arange(count)[:, None]
    )
    return type(tower).rot_pos_emb(stand_in, grid)


def qwen_patch_tables(tower: PreTrainedModel, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    if hasattr(tower, "rotary_emb"):
        return tower.rotary_emb(hidden, positions)
    angles = (positions[..., None].float() * tower.rotary_pos_emb.inv_freq.float()).flatten(1).repeat(1, 2)
    return angles.cos(), angles.sin()


def qwen_windows(tower: PreTrainedModel, grid: Tensor) -> tuple[Tensor, Tensor]:
    """The order of an image's tokens in which each window is in one piece, and the windows' bounds in patches."""
    if hasattr(tower, "rotary_emb"):
        return _vision_utils.get_vision_window_index(
            grid, tower.spatial_merge_size, tower.window_size, tower.patch_size
        )
    order, bounds = tower.get_window_index(grid)
    return order, torch.tensor(bounds).unique_consecutive()


def qwen_position_taps(tower: PreTrainedModel, grid: Tensor) -> tuple[Tensor, Tensor]:
    """For each patch, the rows of the learned position table that it mixes, and their weights."""
    return _vision_utils.get_vision_interpolation_indices_and_weights(
        grid,
        tower.num_grid_per_side,
        mode=tower.interpolation_mode,
        align_corners=tower.interpolation_align_corners,
        spatial_merge_size=tower.spatial_merge_size,
    )


def pixtral_tables(tower: PreTrainedModel, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    if hasattr(tower, "rotary_emb"):
        return tower.rotary_emb(hidden, positions)
    side = tower.config.image_size // tower.config.patch_size
    return tower.patch_positional_embedding(hidden, positions[:, 0] * side + positions[:, 1])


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


def processor_class(model_type: str) -> Any:
    """None for a model that has no processor."""
    name = PROCESSOR_MAPPING_NAMES.get(model_type)
    pixtral = "transformers.models.pixtral"
    usual, for_pil = f"{pixtral}.image_processing_pixtral", f"{pixtral}.image_processing_pil_pixtral"
    if name != "PixtralProcessor" or is_torchvision_available() or not importlib.util.find_spec(for_pil):
        return name and getattr(transformers, name)
    # transformers 5 withholds it for the sake of one function, which its image processor for PIL has too.
    sys.modules[usual] = importlib.import_module(for_pil)
    try:
        return importlib.import_module(f"{pixtral}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[usual]


def video_keyword(processor: Any, stand_in: Any) -> dict[str, Any]:
    """transformers 5 takes a ready part in `from_pretrained`. transformers 4 asks the processor for its class."""
    return {} if hasattr(processor, "video_processor_class") else {"video_processor": stand_in}


def place_trainer(arguments: Any, rank: int, ranks: int) -> None:
    """Each process trains on one device, even if it sees more. Under DeepSpeed on CPUs, accelerate counts no ranks."""
    arguments._n_gpu = min(arguments.n_gpu, 1)
    if (state := arguments.distributed_state).num_processes != ranks:
        state.num_processes, state.process_index, state.local_process_index = ranks, rank, int(os.environ["LOCAL_RANK"])


def compile_package(program: torch.export.ExportedProgram, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch's own use of its own class
        torch._inductor.aoti_compile_and_package(program, package_path=str(path))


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
