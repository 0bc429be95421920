"""Loading transformers' processors for images and text where torchvision is not installed.

Many processors build a video processor whether or not they will meet a video, and every one of those needs torchvision.
Some releases also withhold classes that work without it.
"""

import ast
import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import transformers
from transformers import ProcessorMixin
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.utils import cached_file, is_torchvision_available

_MODELS = "transformers.models"


class NoVideos(dict[str, object]):
    """Takes the place of a video processor. It is a dict so that it can be written out with the other settings."""

    num_frames = fps = _auto_class = None
    model_input_names = ()

    @classmethod
    def from_pretrained(cls, *args: object, **kwargs: object) -> "NoVideos":
        return cls()

    def save_pretrained(self, *args: object, **kwargs: object) -> None:
        """Save nothing."""


def checkpoint_file(name: str, file_name: str, **hub: object) -> str | None:
    """Return the path of a file in a model's folder or hub repository, or None if it has no such file."""
    return cached_file(name, file_name, _raise_exceptions_for_missing_entries=False, **hub)


def qwen_smart_resize(height: int, width: int, factor: int, min_pixels: float, max_pixels: float) -> tuple[int, int]:
    """Return the size at which Qwen2-VL reads an image, from the one of its modules that needs no torchvision."""
    for_pil = f"{_MODELS}.qwen2_vl.image_processing_pil_qwen2_vl"
    module = for_pil if importlib.util.find_spec(for_pil) else f"{_MODELS}.qwen2_vl.image_processing_qwen2_vl"
    return importlib.import_module(module).smart_resize(height, width, factor, min_pixels, max_pixels)


def is_processor_class(name: str) -> bool:
    """Whether a class joins a tokenizer with an image processor, and is not one of those."""
    return name in PROCESSOR_MAPPING_NAMES.values() and name.endswith("Processor") and "ImageProcessor" not in name


def processor_class(model_type: str, saved_name: str | None = None) -> type[ProcessorMixin] | None:
    """Import the processor class that a checkpoint names, or else its model's. Returns None if it has neither."""
    name = saved_name if saved_name in PROCESSOR_MAPPING_NAMES.values() else PROCESSOR_MAPPING_NAMES.get(model_type)
    if name is None:
        return None
    if not is_torchvision_available():
        if name == "PixtralProcessor":
            return _import_with_pil("Pixtral")
        if name == "Gemma4Processor":
            return _import_with_pil("Gemma4")
        if name == "PaddleOCRVLProcessor":
            return _with_auto_image_processor(getattr(transformers, name))
        if name in ("Idefics3Processor", "SmolVLMProcessor"):
            _expose_pil_image_processor("Idefics3")
            _expose_pil_image_processor("SmolVLM")
        if name == "SmolVLMProcessor":
            _import_smolvlm_processor()
    return getattr(transformers, name)


@contextlib.contextmanager
def _substituted(name: str, module: ModuleType) -> Iterator[None]:
    """Make `import name` give `module` for a while, unless the real one is imported already."""
    sys.modules.setdefault(name, module)
    try:
        yield
    finally:
        if sys.modules[name] is module:
            del sys.modules[name]


def _import_with_pil(family: str) -> type[ProcessorMixin]:
    """Import a processor that takes helpers from its family's torchvision code, which the PIL code has too.

    Pixtral's does so from transformers 5.5, and Gemma 4's in 5.10 to 5.20.
    """
    model_type, name = family.lower(), f"{family}Processor"
    package = f"{_MODELS}.{model_type}"
    for_pil = f"{package}.image_processing_pil_{model_type}"
    if not importlib.util.find_spec(for_pil):
        return getattr(transformers, name)
    with _substituted(f"{package}.image_processing_{model_type}", importlib.import_module(for_pil)):
        return getattr(importlib.import_module(f"{package}.processing_{model_type}"), name)


def _with_auto_image_processor(base: type[ProcessorMixin]) -> type[ProcessorMixin]:
    """Give the real `AutoImageProcessor` to a class that looks it up by name, which finds a dummy in 5.5 to 5.15."""
    if not getattr(transformers.AutoImageProcessor, "is_dummy", False):
        return base
    real = importlib.import_module(f"{_MODELS}.auto.image_processing_auto").AutoImageProcessor

    def find_class(name: str) -> type:
        return real if name == "AutoImageProcessor" else base.get_possibly_dynamic_module(name)

    return _subclass(base, get_possibly_dynamic_module=staticmethod(find_class))


def _import_smolvlm_processor() -> None:
    """Import it without its video processor, from which transformers 4.57 to 5.2 take three prompts for videos."""
    videos = ModuleType(f"{_MODELS}.smolvlm.video_processing_smolvlm")
    source = Path(transformers.__file__).parent / "models" / "smolvlm" / "video_processing_smolvlm.py"
    for statement in ast.parse(source.read_bytes()).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=value)):
                setattr(videos, name, value)
    with _substituted(videos.__name__, videos):
        importlib.import_module(f"{_MODELS}.smolvlm.processing_smolvlm")


def _expose_pil_image_processor(family: str) -> None:
    """Replace the dummy that transformers 5.15 has for this class, because its docstrings mention torchvision."""
    package, name = importlib.import_module(f"{_MODELS}.{family.lower()}"), f"{family}ImageProcessorPil"
    if getattr(getattr(package, name, None), "is_dummy", False):
        module = importlib.import_module(f"{package.__name__}.image_processing_pil_{family.lower()}")
        setattr(package, name, getattr(module, name))


def without_videos(base: type[ProcessorMixin]) -> type[ProcessorMixin]:
    """Derive a class of the same name whose video processor is `NoVideos`."""

    def find_class(name: str) -> type:
        return NoVideos if name.endswith("VideoProcessor") else base.get_possibly_dynamic_module(name)

    def check_part(self: ProcessorMixin, name: str, part: object) -> type:
        return NoVideos if isinstance(part, NoVideos) else base.check_argument_for_proper_class(self, name, part)

    def load_parts(*args: object, **kwargs: object) -> list[object]:
        names = base.get_attributes()
        others = [name for name in names if name != "video_processor"]
        loader = _subclass(base, get_attributes=staticmethod(lambda: others))
        parts = loader._get_arguments_from_pretrained(*args, **kwargs)
        parts.insert(names.index("video_processor"), NoVideos())
        return parts

    def from_pretrained(cls: type[ProcessorMixin], name: str, **options: object) -> ProcessorMixin:
        return base.from_pretrained.__func__(cls, name, video_processor=NoVideos(), **options)

    derived = _subclass(base, check_argument_for_proper_class=check_part)
    if not hasattr(base, "get_attributes"):  # transformers 4 looks each part's class up by name
        derived.get_possibly_dynamic_module = staticmethod(find_class)
    elif hasattr(base, "_get_arguments_from_pretrained"):  # 5.0 to 5.24 load every part
        derived._get_arguments_from_pretrained = staticmethod(load_parts)
    else:  # later releases take a ready one
        derived.from_pretrained = classmethod(from_pretrained)
    return derived


def _subclass(base: type[ProcessorMixin], **members: object) -> type[ProcessorMixin]:
    """Derive a class of the same name and module, which transformers and diffusers save and test."""
    return type(base.__name__, (base,), {"__module__": base.__module__, **members})


def needs_a_first_image(processor: ProcessorMixin) -> bool:
    """Whether a processor refuses rows of images that begin with an empty one. It then joins all rows anyway."""
    return transformers.__version__.startswith("4.") and type(processor).__name__.startswith("Qwen")
