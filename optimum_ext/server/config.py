"""The server's settings."""

from dataclasses import dataclass, field

from ..compat.peft import BASE
from ..errors import OptimumExtError
from ..io.json_types import JsonObject
from ..loading.device_config import DeviceConfig
from ..loading.drafts import DraftConfig
from ..loading.step_caches import StepCacheConfig

SMALL_BATCH = 16  # the default, except for chat on a card


@dataclass(frozen=True, kw_only=True)
class ServeConfig(DeviceConfig, DraftConfig, StepCacheConfig):
    model_name_or_path: str
    served_model_name: str | None
    token: str | None = field(repr=False)
    lora_id: str | None
    variant: str | None
    single_file_config: str | None
    processor_kwargs: JsonObject
    host: str
    port: int
    api_key: str | None = field(repr=False)
    no_api_key: bool
    allowed_image_hosts: list[str]
    max_batch_size: int | None  # None for the default of the kind of model, and of the device
    max_queue: int
    max_model_len: int | None
    max_body_bytes: int
    max_images: int
    max_pixels: int
    kv_cache_bytes: int | None
    image_sizes: list[tuple[int, int]]
    num_inference_steps: int | None
    guidance_scale: float | None
    fps: float | None = None
    max_frames: int | None = None
    lora_modules: list[tuple[str, str]] = field(default_factory=list)  # each adapter's name, and where it is
    true_cfg_scale: float | None = None
    max_input_bytes: int
    shutdown_timeout: float  # seconds

    def __post_init__(self) -> None:
        names = [self.model_name, BASE, *(name for name, _ in self.lora_modules)]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise OptimumExtError(f"--lora_modules needs a new name for each adapter, and {repeated[0]} is taken.")
        if self.lora_modules and self.lora_id:
            raise OptimumExtError("--lora_id would be merged under each of --lora_modules. List it among those.")

    @property
    def adapters(self) -> dict[str, str]:
        return dict(self.lora_modules)

    @property
    def model_names(self) -> list[str]:
        """The names that a request may give as its model."""
        return [self.model_name, *self.adapters]

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model_name_or_path
