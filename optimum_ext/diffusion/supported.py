"""Which pipelines are supported. Any other may do anything with its timesteps and networks, and so runs as in stock."""

from .. import models, patches
from ..models.base import PipelineSpec
from ..patches import provenance


def family_of(pipe: patches.Target) -> PipelineSpec | None:
    """Return what is known of a stock pipeline, or of a subclass that overrides none of its methods."""
    stock_class = next((base for base in type(pipe).__mro__ if base.__module__.startswith("diffusers.")), None)
    name = stock_class and models.pipeline_family(stock_class.__name__)
    return models.PIPELINES[name] if name and not provenance.overridden_method(type(pipe)) else None


def left_to_stock(pipe: patches.Target) -> str:
    """Say why a pipeline of no supported family is off the fast path, and what can be done."""
    if method := provenance.overridden_method(type(pipe)):
        cause = f"it has a {method} of its own"
    else:
        cause = "it is not a supported pipeline"
    return f"{cause}, so it runs as in stock. To speed up its denoiser alone, optimize that with dtype=pipe.dtype"
