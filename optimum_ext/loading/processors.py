"""Loading a checkpoint's own processor, for text, images and videos, without torchvision."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import transformers
from transformers import BatchEncoding, PretrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from .. import compat
from ..compat.transformers_processors import checkpoint_file, processor_class, without_videos
from ..io import files
from . import from_pretrained
from .video_processors import VIDEO_PROCESSORS

ReadFile = Callable[[str], dict[str, Any]]  # one of a checkpoint's JSON files, by name; empty if it is absent


class TextOnly:
    """Gives a decoder's tokenizer the interface of a processor."""

    image_processor = None

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.chat_template = tokenizer.chat_template

    def apply_chat_template(self, messages: Sequence[Mapping[str, object]], **options: object) -> str:
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def __call__(self, text: list[str], images: None, **options: object) -> BatchEncoding:
        return self.tokenizer(text, return_token_type_ids=False, **options)


def load(name: str, config: PretrainedConfig, **options: object) -> ProcessorMixin:
    """Load a model's processor from a folder or the hub. `options` go to `from_pretrained`."""
    read = _file_reader(name, options)
    with from_pretrained.reading(f"the processor of {name}"):
        saved_name = _saved_class_name(read)
        own_class = processor_class(config.model_type, saved_name)
        is_misnamed = saved_name is not None and not hasattr(transformers, saved_name)
        return _load_with(_choose_loader(own_class, is_misnamed), name, read, options)


def load_from_pipeline(name: str, subfolder: str, class_name: str, **hub: object) -> ProcessorMixin:
    """Load a pipeline's component that is a processor. Its folder has no model's config to tell its class."""
    options = {**hub, "subfolder": subfolder}
    with from_pretrained.reading(f"the {subfolder} of {name}"):
        loader = _choose_loader(processor_class("", class_name), avoids_auto=True)
        return _load_with(loader, name, _file_reader(name, options), options)


def _file_reader(name: str, options: Mapping[str, object]) -> ReadFile:
    hub = {key: options[key] for key in ("token", "revision", "cache_dir", "subfolder") if options.get(key)}

    @functools.cache
    def read(file_name: str) -> dict[str, Any]:
        path = checkpoint_file(name, file_name, **hub)
        return files.read_json(path, "processor's file") if path else {}

    return read


def _load_with(loader: type, name: str, read: ReadFile, options: Mapping[str, Any]) -> ProcessorMixin:
    processor = from_pretrained.pretrained(loader, name, None, **options)
    if video_class := VIDEO_PROCESSORS.get(type(processor).__name__):
        processor.video_processor = video_class(_video_settings(read), processor)
    return processor


def _saved_class_name(read: ReadFile) -> str | None:
    """Return the processor class that a checkpoint names. GLM-OCR has another model's, and none of its own."""
    file_names = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json")
    return next(filter(None, (read(file_name).get("processor_class") for file_name in file_names)), None)


def _video_settings(read: ReadFile) -> dict[str, Any]:
    """Return the settings for videos. As in stock, a checkpoint that has none lends them those for images."""
    return (
        read("processor_config.json").get("video_processor")
        or read("video_preprocessor_config.json")
        or read("preprocessor_config.json")
        or read("processor_config.json").get("image_processor", {})
    )


def _choose_loader(own_class: type[ProcessorMixin] | None, avoids_auto: bool) -> type:
    if own_class is None:
        return transformers.AutoProcessor
    if compat.accepts(own_class.__init__, "video_processor"):
        return without_videos(own_class)
    is_withheld = own_class is not getattr(transformers, own_class.__name__)
    return own_class if is_withheld or avoids_auto else transformers.AutoProcessor
