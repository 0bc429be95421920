"""The private side of diffusers' first-block cache and MagCache, which are hooks on a denoiser's blocks."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

_KINDS = {"diffusers.hooks.first_block_cache": "first_block", "diffusers.hooks.mag_cache": "mag"}
Streams = tuple[Tensor, Tensor | None]  # the image's tokens, and the text's if the block returns those too


def kind_of(hook: Any) -> str | None:
    """Name the cache that a hook belongs to. While MagCache calibrates, it is no cache."""
    if getattr(getattr(hook, "config", None), "calibrate", False):
        return None
    return _KINDS.get(type(hook).__module__)


def hook_of(block: nn.Module) -> Any:
    """Return a block's cache hook, or None. The first block's has the `threshold`, or MagCache's `config`."""
    hooks = getattr(vars(block).get("_diffusers_hook"), "hooks", {})
    return next(filter(kind_of, hooks.values()), None)


def config_of(model: nn.Module) -> Any:
    """Return what `enable_cache` was given. MagCache's hooks read it at every step."""
    return model._cache_config


def flux_mag_ratios() -> Tensor:
    from diffusers.hooks.mag_cache import FLUX_MAG_RATIOS

    return FLUX_MAG_RATIOS


def state_of(block: nn.Module) -> Any:
    """Return what the cache keeps for the guidance pass that the pipeline has named, or None if it names none."""
    try:
        return hook_of(block).state_manager.get_state()
    except ValueError:
        return None


def forget_states(block: nn.Module) -> None:
    hook_of(block).state_manager._state_cache.clear()


@contextlib.contextmanager
def bypassed(blocks: Iterable[nn.Module]) -> Iterator[None]:
    """Have each block's cache hook pass its calls straight on."""
    links = [hook_of(block).fn_ref for block in blocks]
    hooked = [link.forward for link in links]
    try:
        for link in links:
            link.forward = link.original_forward
        yield
    finally:
        for link, forward in zip(links, hooked, strict=True):
            link.forward = forward


def input_streams(block: nn.Module, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Streams:
    metadata = hook_of(block)._metadata
    image = metadata._get_parameter_from_args_kwargs("hidden_states", args, kwargs)
    if metadata.return_encoder_hidden_states_index is None:
        return image, None
    return image, metadata._get_parameter_from_args_kwargs("encoder_hidden_states", args, kwargs)


def output_streams(block: nn.Module, output: Any) -> Streams:
    metadata = hook_of(block)._metadata
    if isinstance(output, Tensor):
        return output, None
    return output[metadata.return_hidden_states_index], output[metadata.return_encoder_hidden_states_index]


def as_output(block: nn.Module, streams: Streams) -> object:
    """Arrange streams as the block would return them."""
    image, text = streams
    if text is None:
        return image
    return (image, text) if hook_of(block)._metadata.return_hidden_states_index == 0 else (text, image)
