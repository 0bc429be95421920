"""The models inside what a user hands to `patch` or `optimize`."""

from typing import TYPE_CHECKING, TypeAlias

from torch import nn

from ..errors import OptimumExtError

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

Target: TypeAlias = "nn.Module | DiffusionPipeline"
DENOISERS = ("unet", "transformer", "transformer_2")


def components(target: Target) -> dict[str, nn.Module]:
    """Return a model under the name "", or the models of a pipeline under theirs."""
    if isinstance(target, nn.Module):
        return {"": target}
    parts = getattr(target, "components", None)
    if not isinstance(parts, dict):
        raise OptimumExtError(f"{type(target).__name__} is not a model or a diffusers pipeline.")
    return {name: part for name, part in parts.items() if isinstance(part, nn.Module)}


def main_models(target: Target) -> dict[str, nn.Module]:
    """Return a pipeline's denoisers, of which Wan 2.2 has two, or the model itself."""
    parts = components(target)
    first = next(iter(parts))
    return {name: parts[name] for name in DENOISERS if name in parts} or {first: parts[first]}


def main_model(target: Target) -> nn.Module:
    return next(iter(main_models(target).values()))


def named_modules(target: Target) -> list[tuple[str, nn.Module]]:
    return [pair for name, part in components(target).items() for pair in part.named_modules(prefix=name)]
