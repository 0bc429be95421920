"""Z-Image."""

from .base import Family, PipelineSpec
from .base.family import image_classes

FAMILY = Family(
    names=("Z-Image",),
    pipelines={
        "ZImage": PipelineSpec(
            image_classes("ZImage"),
            follows_source=True,
            templates_prompts=True,
            own_defaults=True,
            cuts_prompts=True,
        )
    },
)
