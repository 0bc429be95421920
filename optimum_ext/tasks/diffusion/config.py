"""The settings of the commands that generate images and videos."""

import functools
from dataclasses import dataclass, field

from ...loading.device_config import DeviceConfig
from ...loading.pipeline_checkpoint import PipelineCheckpoint
from ...loading.step_caches import StepCacheConfig


@dataclass(frozen=True, kw_only=True)
class VideoConfig:
    image_path: list[str] | None  # the first frames
    num_frames: int
    fps: int
    gif: bool
    save_frames_as_images: bool


@dataclass(frozen=True, kw_only=True)
class DiffusionConfig(DeviceConfig, StepCacheConfig):
    model_name_or_path: str
    variant: str | None
    single_file_config: str | None
    lora_id: str | None
    lora_id_2: str | None = None
    lora_scale: float | None
    unet_adapter_name_or_path: str | None = None
    text_encoder_adapter_name_or_path: str | None = None

    prompts: list[str]
    prompts_file: str | None
    prompts_2: list[str] | None = None
    prompts_3: list[str] | None = None
    negative_prompts: list[str] | None
    negative_prompts_2: list[str] | None = None
    negative_prompts_3: list[str] | None = None
    use_compel: bool = False
    num_images_per_prompt: int  # or videos
    batch_size: int
    seed: int

    height: int
    width: int
    scheduler: str | None
    timestep_spacing: str | None
    num_inference_steps: int
    guidance_scale: float
    true_cfg_scale: float | None = None
    eta: float
    use_freeu: bool = False
    use_zero_snr: bool = False
    source_images: list[str] = field(default_factory=list)  # of one result
    mask_image: str | None = None
    strength: float | None = None
    control_image: str | None = None
    controlnet_model_name_or_path: str = ""
    control_preprocessing_type: str = ""
    video: VideoConfig | None = None
    given_flags: frozenset[str] = frozenset()  # which of those whose default depends on the model the user gave

    quant_mode: str | None
    quant_config: str | None
    distributed: bool
    use_distributed_cfg: bool
    context_parallel_size: int
    graph_dir: str | None
    throughput_warmup_steps: int
    profiling_warmup_steps: int
    profiling_steps: int
    output_type: str
    image_save_dir: str  # or the videos'
    pipeline_save_dir: str | None

    @functools.cached_property
    def checkpoint(self) -> PipelineCheckpoint:
        return PipelineCheckpoint(self.model_name_or_path, self.variant, self.single_file_config)

    @property
    def task(self) -> str:
        """The task, as `PipelineSpec` names it."""
        if self.video:
            return "Image2Video" if self.video.image_path else "Text2Video"
        if self.mask_image:
            return "Inpainting"
        return "Image2Image" if self.source_images else "Text2Image"
