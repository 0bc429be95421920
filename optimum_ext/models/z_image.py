"""Z-Image."""

from .base import Family, PipelineSpec
from .base.family import image_classes

FAMILY = Family(names=("Z-Image",), pipelines={"ZImage": PipelineSpec(image_classes("ZImage"), cuts_prompts=True)})
