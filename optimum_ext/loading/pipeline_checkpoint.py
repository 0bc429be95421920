"""Load a diffusion checkpoint from a folder, a hub name or a single .safetensors file."""

import functools
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diffusers
import safetensors
import torch
import transformers
from diffusers import DiffusionPipeline, ModelMixin

from .. import compat
from ..compat.transformers_processors import is_processor_class
from ..errors import OptimumExtError
from ..patches.targets import DENOISERS
from . import from_pretrained, processors

_TEXT_ENCODER_PREFIXES = ("cond_stage_model", "conditioner", "text_encoders")


def is_single_file(name: str) -> bool:
    return name.lower().endswith(".safetensors") and not os.path.isdir(name)


def is_pipeline(name: str, token: str | None) -> bool:
    """Return whether a checkpoint is diffusers', and not transformers'."""
    if is_single_file(name):
        return True
    from_pretrained.check_folder(name)
    try:
        diffusers.DiffusionPipeline.load_config(name, token=token)
    except OSError:
        return False
    return True


@dataclass(frozen=True)
class PipelineCheckpoint:
    """Says where a pipeline's files are, and loads the pipeline or one of its components."""

    name: str
    variant: str | None = None
    single_file_config: str | None = None  # a folder or a hub name with the configs and tokenizers
    revision: str | None = None
    token: str | None = field(default=None, repr=False)

    @functools.cached_property
    def config_source(self) -> str:
        """The folder or hub name that holds its configs."""
        if not is_single_file(self.name):
            if self.single_file_config:
                raise OptimumExtError(f"--single_file_config is for a .safetensors file, which {self.name} is not.")
            return self.name
        if not os.path.isfile(self.name):
            raise OptimumExtError(f"There is no model file {self.name}.")
        with from_pretrained.reading(f"the model {self.name}"):
            return self.single_file_config or compat.diffusers.single_file_config(self.name)

    @functools.cached_property
    def index(self) -> dict[str, Any]:
        """The content of its `model_index.json`."""
        from_pretrained.check_folder(self.config_source)
        what = f"the model {self.name}"
        if self.config_source != self.name:
            what = f"the configs for {self.name} from {self.config_source} (--single_file_config names another place)"
        with from_pretrained.reading(what):
            return diffusers.DiffusionPipeline.load_config(self.config_source, revision=self.revision, token=self.token)

    @property
    def class_name(self) -> str:
        return self.index["_class_name"]

    @property
    def denoiser_classes(self) -> list[str]:
        """The class of its UNet or transformer. Wan 2.2 has two."""
        entries = [self.index.get(name) for name in DENOISERS]  # an entry is [library, class]
        return [entry[1] for entry in entries if entry and entry[1]]

    def load(
        self, pipeline_class: type[DiffusionPipeline], dtype: torch.dtype, **components: torch.nn.Module | None
    ) -> DiffusionPipeline:
        """Load the pipeline, with `components` in place of its own."""
        hub = {"revision": self.revision, "token": self.token}
        prefixes = self._weight_prefixes() if self.config_source != self.name else set()
        if prefixes and ("unet" in self.index or "text_encoders.t5xxl" in prefixes):  # one file with a whole pipeline
            if prefixes.isdisjoint(_TEXT_ENCODER_PREFIXES):
                for name, entry in self.index.items():
                    if name.startswith("text_encoder") and entry[1]:  # an entry is [library, class]
                        components[name] = self.load_component(name, dtype)
            return self._from_single_file(pipeline_class, dtype, **hub, **components)
        if prefixes:  # a transformer alone, as Flux is published; the rest comes with the configs
            denoiser_class = getattr(diffusers, self.index["transformer"][1])
            components["transformer"] = self._from_single_file(denoiser_class, dtype, subfolder="transformer", **hub)
        self._check_variant()
        own_processors = self._load_processors()
        given = {**components, **dict.fromkeys(own_processors, from_pretrained.NOT_LOADED)}
        pipe = from_pretrained.pretrained(
            pipeline_class, self.config_source, dtype, variant=self.variant, **hub, **given
        )
        pipe.register_modules(**own_processors)  # loading would check each against a class that may be a dummy
        return pipe

    def _load_processors(self) -> dict[str, transformers.ProcessorMixin]:
        """Load the components that read both text and images. diffusers could do that only with torchvision."""
        hub = {"revision": self.revision, "token": self.token}
        return {
            name: processors.load_from_pipeline(self.config_source, name, entry[1], **hub)
            for name, entry in self.index.items()
            if isinstance(entry, list) and entry[0] == "transformers" and is_processor_class(entry[1])
        }

    def _weight_prefixes(self) -> set[str]:
        """Return the first part, and the first two parts, of each weight's name in the single file."""
        with from_pretrained.reading(f"the model {self.name}"), safetensors.safe_open(self.name, "pt") as file:
            names = file.keys()
        return {".".join(name.split(".")[:count]) for name in names for count in (1, 2)}

    def load_component(self, name: str, dtype: torch.dtype) -> torch.nn.Module:
        """Load one component from the folder or hub name that holds the configs."""
        library, class_name = self.index[name]
        loader = getattr(transformers if library == "transformers" else diffusers, class_name)
        hub = {"revision": self.revision, "token": self.token}
        self._check_variant()
        return from_pretrained.pretrained(
            loader, self.config_source, dtype, subfolder=name, variant=self.variant, **hub
        )

    def _from_single_file(
        self, loader: type[DiffusionPipeline | ModelMixin], dtype: torch.dtype, **options: object
    ) -> DiffusionPipeline | ModelMixin:
        with from_pretrained.reading(f"the model {self.name}"):
            return loader.from_single_file(
                self.name, config=self.config_source, **options, **compat.transformers.dtype_keyword(loader, dtype)
            )

    def _check_variant(self) -> None:
        """Refuse a variant that the folder has no weights for, and name those that it has."""
        names = [path.name for path in Path(self.config_source).glob("*/*") if path.suffix in (".safetensors", ".bin")]
        variants = {re.split("[.-]", name)[1] if name.count(".") > 1 else None for name in names}
        if variants and self.variant not in variants:
            advice = " or ".join(
                f"give --variant {variant}" if variant else "drop --variant" for variant in sorted(variants, key=str)
            )
            raise OptimumExtError(
                f"{self.config_source} has no {self.variant or 'plain'} weights. To load it, {advice}."
            )
