"""A diffusion checkpoint as people have it: a folder or a hub name, perhaps of one variant, or a single file."""

import functools
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diffusers
import safetensors

from .. import compat, compat_diffusers
from ..errors import OptimumExtError
from . import loading


def is_single_file(name: str) -> bool:
    return name.lower().endswith(".safetensors") and not os.path.isdir(name)


def is_pipeline(name: str, token: str | None) -> bool:
    """Whether a checkpoint is diffusers', and not transformers'."""
    if is_single_file(name):
        return True
    loading.check_folder(name)
    try:
        diffusers.DiffusionPipeline.load_config(name, token=token)
    except OSError:
        return False
    return True


@dataclass(frozen=True)
class Checkpoint:
    name: str
    variant: str | None = None
    single_file_config: str | None = None  # a folder or a hub name with the configs and tokenizers
    revision: str | None = None
    token: str | None = field(default=None, repr=False)

    @functools.cached_property
    def home(self) -> str:
        """Where its configs are."""
        if not is_single_file(self.name):
            if self.single_file_config:
                raise OptimumExtError(f"--single_file_config is for a .safetensors file, which {self.name} is not.")
            return self.name
        if not os.path.isfile(self.name):
            raise OptimumExtError(f"There is no model file {self.name}.")
        with loading.reading(f"the model {self.name}"):
            return self.single_file_config or compat_diffusers.single_file_config(self.name)

    @functools.cached_property
    def index(self) -> dict[str, Any]:
        """Its `model_index.json`."""
        loading.check_folder(self.home)
        what = f"the model {self.name}"
        if self.home != self.name:
            what = f"the configs for {self.name} from {self.home} (--single_file_config names another place)"
        with loading.reading(what):
            return diffusers.DiffusionPipeline.load_config(self.home, revision=self.revision, token=self.token)

    @property
    def class_name(self) -> str:
        return self.index["_class_name"]

    def load(self, kind: Any, dtype: Any, **parts: Any) -> Any:
        hub = {"revision": self.revision, "token": self.token}
        if self.home != self.name and self._holds_whole_pipeline():
            return self._from_single_file(kind, dtype, **hub, **parts)
        if self.home != self.name:  # as Flux is published; the rest comes with the configs
            denoiser = getattr(diffusers, self.index["transformer"][1])
            parts["transformer"] = self._from_single_file(denoiser, dtype, subfolder="transformer", **hub)
        self._check_variant()
        return loading.pretrained(kind, self.home, dtype, variant=self.variant, **hub, **parts)

    def _holds_whole_pipeline(self) -> bool:
        with loading.reading(f"the model {self.name}"), safetensors.safe_open(self.name, "pt") as file:
            names = file.keys()
        return "unet" in self.index or any(name.startswith("text_encoders.t5xxl.") for name in names)

    def _from_single_file(self, kind: Any, dtype: Any, **options: Any) -> Any:
        with loading.reading(f"the model {self.name}"):
            return kind.from_single_file(self.name, config=self.home, **options, **compat.dtype_keyword(kind, dtype))

    def _check_variant(self) -> None:
        names = [path.name for path in Path(self.home).glob("*/*") if path.suffix in (".safetensors", ".bin")]
        found = {re.split("[.-]", name)[1] if name.count(".") > 1 else None for name in names}
        if found and self.variant not in found:
            advice = " or ".join(f"give --variant {one}" if one else "drop --variant" for one in sorted(found, key=str))
            raise OptimumExtError(f"{self.home} has no {self.variant or 'plain'} weights. To load it, {advice}.")
