"""Flux 2 and klein."""

from .base import Family, PipelineSpec

FAMILY = Family(
    names=("Flux 2", "Flux 2 klein"),
    pipelines={
        "Flux2": PipelineSpec(
            {"Text2Image": "Flux2Pipeline", "Image2Image": "Flux2Pipeline"},
            edits=True,
            joins_sources=True,
            follows_source=True,
            templates_prompts=True,
            own_defaults=True,
        ),
        "Flux2Klein": PipelineSpec(
            {
                "Text2Image": "Flux2KleinPipeline",
                "Image2Image": "Flux2KleinPipeline",
                "Inpainting": "Flux2KleinInpaintPipeline",
            },
            edits=True,
            joins_sources=True,
            follows_source=True,
            templates_prompts=True,
            own_defaults=True,
        ),
    },
)
