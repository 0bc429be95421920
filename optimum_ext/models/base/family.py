"""Everything that is known about one family of models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from ...patches.rule import Rule, Shard
from .decoder import Decoder
from .denoiser import Denoiser
from .tower import Tower
from .vision import Vision


@dataclass(frozen=True)
class PipelineSpec:
    """Describes the diffusers pipelines that run one kind of checkpoint, to `optimize` and the commands.

    A task is "Text2Image", "Image2Image", "Inpainting", "Text2Video" or "Image2Video".
    """

    has_unet: bool = False  # which brings DDIM as the commands' default, ControlNet and FreeU
    freeu: Mapping[str, float] = field(default_factory=dict)  # the values that its authors give
    makes_video: bool = False
    fp32_parts: tuple[str, ...] = ()  # components that its authors keep in fp32
    cuts_prompts: bool = False  # whether `encode_prompt` works in shapes that follow a prompt, and so runs on the host
    compel: str | None = None  # the class of that library that weights its prompts
    classes: Mapping[str, str] = field(default_factory=dict)  # by task; if empty, see `with_usual_classes`
    controlnet_classes: Mapping[str, str] = field(default_factory=dict)  # the same, with a ControlNet
    edits: bool = False  # whether "Image2Image" follows an instruction, in place of redrawing by some strength
    joins_sources: bool = False  # whether a list of images is the sources of one result, and not a batch
    follows_source: bool = False  # whether a result has its source's shape when no size is given
    takes_batches: bool = True  # whether one call can take several prompts
    templates_prompts: bool = False  # whether a prompt goes into a chat template, where special tokens mark the parts
    own_defaults: bool = False  # whether the commands take its pipelines' steps and guidance, and not optimum-habana's

    def with_usual_classes(self, prefix: str) -> "PipelineSpec":
        """Unless it names its classes, name them as diffusers does for most families."""
        if self.classes:
            return self
        if self.makes_video:
            classes = {"Text2Video": f"{prefix}Pipeline", "Image2Video": f"{prefix}ImageToVideoPipeline"}
            return replace(self, classes=classes)
        return replace(self, classes=image_classes(prefix), controlnet_classes=image_classes(f"{prefix}ControlNet"))


def image_classes(prefix: str) -> dict[str, str]:
    endings = {"Text2Image": "Pipeline", "Image2Image": "Img2ImgPipeline", "Inpainting": "InpaintPipeline"}
    return {task: prefix + ending for task, ending in endings.items()}


@dataclass(frozen=True)
class Family:
    """Describes a family of models in tables.

    Unless a comment says otherwise, a key is the name of the library class whose `forward` a module runs.
    """

    names: tuple[str, ...] = ()  # as the docs and messages list it
    rules: Mapping[str, Rule] = field(default_factory=dict)
    processors: Mapping[str, Callable[..., object]] = field(default_factory=dict)  # by diffusers' processor
    shards: Mapping[str, tuple[Shard, ...]] = field(default_factory=dict)
    decoders: Mapping[str, type[Decoder]] = field(default_factory=dict)
    visions: Mapping[str, type[Vision]] = field(default_factory=dict)
    towers: Mapping[str, type[Tower]] = field(default_factory=dict)
    denoisers: Mapping[str, type[Denoiser]] = field(default_factory=dict)
    text_encoders: Mapping[str, type[Denoiser]] = field(default_factory=dict)  # only as parts of a pipeline
    text_towers: Mapping[str, type[Tower]] = field(default_factory=dict)  # by the dual encoder's `model_type`
    captions: Mapping[str, str] = field(default_factory=dict)  # by `model_type`, if it has no chat: how to ask for one
    pipelines: Mapping[str, PipelineSpec] = field(default_factory=dict)  # by how its classes' names start
