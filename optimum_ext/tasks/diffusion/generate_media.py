"""Plan the images or videos, generate them in batches, and write each as it is finished."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from diffusers import DiffusionPipeline
from torch import Tensor
from tqdm import tqdm

from ... import api, backends, patches
from ...backends import profiling
from ...backends.base import Backend
from ...errors import OptimumExtError, warn
from ...io import files, folders
from ...io.images import display_name, load_image
from ...io.json_types import JsonObject
from ...loading import adapters, noise_schedulers, pipelines, source_images, step_caches
from ...loading.device_config import OptimizeOptions, builds_graphs
from ...loading.prompter import warn_about_special_tokens
from ...parallel import process_groups, world
from ...quantization.config import find as find_fp8_config
from ...reporting import Report
from ...runtime.saved_graphs import manifest, save_and_load
from . import media_files, pipeline_inputs
from .config import DiffusionConfig
from .pipeline_inputs import MediaRequest

RESULTS_VERSION = 1
_RECORDED_NUMBERS = (
    "num_inference_steps",
    "guidance_scale",
    "height",
    "width",
    "eta",
    "strength",
    "true_cfg_scale",
    "num_frames",
)


@dataclass
class MediaResult:
    noun: str  # "image" or "video"
    count: int  # written by this rank
    folder: Path
    throughput: float  # results a second
    report: Report


class ProgressCallback:
    """A pipeline's step callback, which advances the progress bar and the profiler, and measures throughput."""

    def __init__(self, bar: tqdm, backend: Backend, warmup_steps: int, step_profiler: Callable[[], None]) -> None:
        self.bar = bar
        self.backend = backend
        self.warmup_steps = warmup_steps
        self.step_profiler = step_profiler
        self.steps = 0
        self.batch_size = 0  # of the running call, without padding
        self.done = 0.0  # results, in fractions
        self.starts = [(time.perf_counter(), 0.0)]  # the time and `done` at the start, and after the warm-up

    def __call__(
        self, pipe: DiffusionPipeline, step: int, timestep: Tensor, tensors: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        self.steps += 1
        self.done += self.batch_size / pipe.num_timesteps
        self.bar.update(min(self.done, self.bar.total) - self.bar.n)
        self.step_profiler()
        if self.steps == self.warmup_steps:
            self.backend.device.synchronize()
            self.starts.append((time.perf_counter(), self.done))
        return {}

    def throughput(self) -> float:
        """Return the results a second since the warm-up, or since the start if the run was no longer than that."""
        started, done_before = self.starts[-1] if self.steps > self.warmup_steps else self.starts[0]
        return (self.done - done_before) / (time.perf_counter() - started)


class RankAssignment:
    """Which results this rank works on, and where they go.

    The ranks of one replica make the same results together, and the first of them writes the files.
    """

    def __init__(self, config: DiffusionConfig) -> None:
        rank = world.rank()
        replica_size = process_groups.size(config.use_distributed_cfg, config.context_parallel_size)
        self.is_sharded = world.under_deepspeed() and not config.distributed and replica_size == 1
        if self.is_sharded:
            replica_size = world.size()
        self.replica, rank_in_replica = divmod(rank, replica_size)
        self.num_replicas = world.size() // replica_size
        self.writes = rank_in_replica == 0
        self.file_suffix = f"_rank{rank}" if self.num_replicas > 1 else ""
        self.folder_suffix = f"_{rank - rank_in_replica}" if config.distributed and self.num_replicas > 1 else ""
        self.chunk_size = config.num_images_per_prompt if config.distributed else 1  # results that stay together

    def select(self, requests: list[MediaRequest]) -> list[MediaRequest]:
        """Return the requests of this rank's replica."""
        chunks = world.part(len(requests) // self.chunk_size, self.replica, self.num_replicas)
        return requests[chunks.start * self.chunk_size : chunks.stop * self.chunk_size]


def run(config: DiffusionConfig) -> MediaResult | None:
    """Generate and write this rank's results. Ranks other than 0 return None."""
    options = config.optimize_options()
    assignment = RankAssignment(config)
    rank = world.rank()
    requests = pipeline_inputs.plan(config)
    sources = pipeline_inputs.load_sources(config)
    device = backends.choose(config.device)
    backend = backends.of(device)
    noun = "video" if config.video else "image"
    if config.graph_dir and backend.graphs.saves == "packages" and config.graphs == "auto":
        options["graphs"] = "compile"
    config = settle(config)
    keeps_one_shape = builds_graphs(options)
    folder = files.make_folder(f"{Path(config.image_save_dir)}{assignment.folder_suffix}")

    pipe = load_pipeline(config, options["dtype"])
    caller = pipeline_inputs.PipelineCaller(pipe, config, sources, requests[0], keeps_one_shape)
    texts = dict.fromkeys(text for request in requests for key, text in request.inputs.items() if "prompt" in key)
    if not pipelines.spec_of(pipe).templates_prompts:
        warn_about_special_tokens(pipe.tokenizer or pipe.tokenizer_2, texts)
    _save_pipeline(pipe, config, assignment)
    optimize(pipe, config, assignment, options)
    were_rebuilt = config.graph_dir and _load_graphs(pipe, config.graph_dir)
    initial_report = api.report(pipe)
    work = assignment.select(requests)
    settings = _recorded_settings(pipe, caller, initial_report.dtype)
    writer = media_files.MediaWriter(folder, assignment.file_suffix, settings, config.video)

    bar_format = "{l_bar}{bar}| {n:.1f}/{total} " + noun + "s [{elapsed}<{remaining}]"
    with contextlib.ExitStack() as stack:
        _claim_folder(folder, stack, device, assignment)
        bar = stack.enter_context(tqdm(total=len(work), disable=rank != 0, bar_format=bar_format))
        profiler = stack.enter_context(profiling.trace(folder, config.profiling_warmup_steps, config.profiling_steps))
        progress = ProgressCallback(bar, backend, config.throughput_warmup_steps, profiler.step)
        for start in range(0, len(work), config.batch_size):
            batch = work[start : start + config.batch_size]
            progress.batch_size = len(batch)
            padding = batch[-1:] * (config.batch_size - len(batch)) if keeps_one_shape and start > 0 else []
            output = caller(batch + padding, output_type=config.output_type, callback_on_step_end=progress)
            if config.output_type == "pil" and assignment.writes:
                writer.write(output, batch)
                if start == 0 and not config.video:
                    caller.check_size(output.images[0])
        throughput = progress.throughput()

    report = api.report(pipe)
    if report.fp8 == "measuring":
        api.finish_measurement(pipe)
    has_new_graphs = were_rebuilt or report.graphs_built > initial_report.graphs_built or report.mode == "lazy"
    if config.graph_dir and has_new_graphs and (assignment.is_sharded or rank == 0):
        api.save_graphs(pipe, config.graph_dir)
    if assignment.writes:
        results: JsonObject = {
            "format_version": RESULTS_VERSION,
            "throughput": throughput,
            f"{noun}s": writer.names,
            "settings": settings,
            "device": report.device,
            "mode": report.mode,
            "graphs_built": report.graphs_built,
            "skipped_steps": report.skipped_steps,
            "blanked": writer.blanked,
        }
        suffix = "" if assignment.folder_suffix or rank == 0 else assignment.file_suffix
        files.write_json(folder / f"results{suffix}.json", results)
    if config.step_cache and work and not report.skipped_steps and assignment.writes:
        warn("--step_cache skipped no step. A higher --step_cache_threshold skips more.")
    if writer.blanked:
        warn(f"The safety checker blanked {len(writer.blanked)} image(s), which the results list.")
    return MediaResult(noun, len(writer.names), folder, throughput, report) if rank == 0 else None


def _recorded_settings(pipe: DiffusionPipeline, caller: pipeline_inputs.PipelineCaller, dtype: str) -> JsonObject:
    """Return what results.json and each PNG say about how the results were made."""
    config = caller.config
    numbers = dict(caller.settings)
    if caller.size:
        numbers["width"], numbers["height"] = caller.size
    settings: JsonObject = {
        "model": config.model_name_or_path,
        "scheduler": type(pipe.scheduler).__name__,
        **{name: numbers[name] for name in _RECORDED_NUMBERS if name in numbers},
        "dtype": dtype,
        "lora": config.lora_id,
        "lora_scale": config.lora_scale,
    }
    if config.lora_id_2:
        settings["lora_2"] = config.lora_id_2
    if config.step_cache:
        settings |= {"step_cache": config.step_cache, "step_cache_threshold": config.threshold}
    if config.mag_ratios:
        settings["mag_ratios"] = list(config.mag_ratios)
    if config.source_images:
        settings["sources"] = [display_name(source) for source in config.source_images]
    for name, source in {"mask": config.mask_image, "control_image": config.control_image}.items():
        if source:
            settings[name] = display_name(source)
    return settings


def settle(config: DiffusionConfig) -> DiffusionConfig:
    """Refuse what can be refused before any weights are loaded, and return the config with a batch size that works."""
    fp8 = find_fp8_config(config.quant_config or False)
    if fp8 and config.quant_mode and fp8.measuring != (config.quant_mode == "measure"):
        raise OptimumExtError(f"--quant_mode {config.quant_mode} disagrees with the mode in {fp8.path}.")
    if config.video:
        media_files.check_video_extra()
        for source in config.video.image_path or ():
            load_image(source)
    pipeline_class = pipelines.class_for(config.checkpoint, config.task, bool(config.control_image))
    name = pipeline_class.__name__
    limit = source_images.max_sources(pipeline_class, bool(config.mask_image))
    if len(config.source_images) > limit:
        raise OptimumExtError(f"--src_image_path has {len(config.source_images)} images, and {name} takes {limit}.")
    step_caches.check(config, config.checkpoint)
    if config.lora_id_2 and len(config.checkpoint.denoiser_classes) < 2:
        raise OptimumExtError(f"{config.model_name_or_path} has no second transformer for --lora_id_2. Use --lora_id.")
    if config.batch_size > 1 and not pipelines.spec_of(pipeline_class).takes_batches:
        warn(f"{name} takes one prompt a call, so --batch_size is 1.")
        return dataclasses.replace(config, batch_size=1)
    return config


def load_pipeline(config: DiffusionConfig, dtype: torch.dtype) -> DiffusionPipeline:
    """Load the stock pipeline, with the scheduler and the adapters that the flags ask for."""
    controlnet = config.controlnet_model_name_or_path if config.control_image else None
    pipe = pipelines.load_for_task(config.checkpoint, config.task, dtype, controlnet)
    spec = pipelines.spec_of(pipe)
    if not spec.has_unet and (config.use_freeu or config.unet_adapter_name_or_path):
        raise OptimumExtError(f"{type(pipe).__name__} has no UNet, for --use_freeu or a UNet adapter.")
    pipe.scheduler = noise_schedulers.choose(
        pipe.scheduler,
        config.scheduler,
        has_unet=spec.has_unet,
        num_inference_steps=config.num_inference_steps,
        timestep_spacing=config.timestep_spacing,
        use_zero_snr=config.use_zero_snr,
    )
    if config.unet_adapter_name_or_path:
        adapters.merge_peft(pipe.unet, config.unet_adapter_name_or_path)
    if config.text_encoder_adapter_name_or_path:
        adapters.merge_peft(pipe.text_encoder, config.text_encoder_adapter_name_or_path)
    _merge_loras(pipe, config)
    if config.use_freeu:
        pipe.enable_freeu(**spec.freeu)
    return pipe


def _merge_loras(pipe: DiffusionPipeline, config: DiffusionConfig) -> None:
    """Merge the LoRAs. If the model has two transformers, say what each one got."""
    if config.lora_id:
        adapters.merge_into_pipeline(pipe, config.lora_id, config.lora_scale)
    if config.lora_id_2:
        adapters.merge_into_pipeline(pipe, config.lora_id_2, config.lora_scale, second=True)
    if (config.lora_id or config.lora_id_2) and len(config.checkpoint.denoiser_classes) == 2 and world.rank() == 0:
        print(f"LoRA of the first transformer, for high noise: {config.lora_id or 'none; --lora_id gives it one'}")
        print(f"LoRA of the second transformer, for low noise: {config.lora_id_2 or 'none; --lora_id_2 gives it one'}")


def _save_pipeline(pipe: DiffusionPipeline, config: DiffusionConfig, assignment: RankAssignment) -> None:
    """Save the pipeline, if that was asked for."""
    if config.pipeline_save_dir and assignment.writes and (world.rank() == 0 or assignment.folder_suffix):
        folder = files.make_folder(f"{Path(config.pipeline_save_dir)}{assignment.folder_suffix}")
        with folders.publishing(folder) as scratch:
            pipe.save_pretrained(scratch)


def optimize(
    pipe: DiffusionPipeline, config: DiffusionConfig, assignment: RankAssignment, options: OptimizeOptions
) -> None:
    options = {**options, "tensor_parallel": assignment.is_sharded, "quant_config": config.quant_config or False}
    api.optimize(
        pipe,
        distributed_cfg=config.use_distributed_cfg,
        context_parallel_size=config.context_parallel_size,
        **options,
    )
    step_caches.enable(config, [pipe])


def _load_graphs(pipe: patches.Target, folder: str) -> bool:
    """Load the graphs that the folder has, if any, and say whether they had to be rebuilt."""
    save_and_load.savable_runtimes(pipe)  # refuses now what could not be saved afterwards
    return (Path(folder) / manifest.NAME).exists() and not save_and_load.load(pipe, Path(folder))


def _claim_folder(folder: Path, stack: contextlib.ExitStack, device: torch.device, assignment: RankAssignment) -> None:
    """Keep other runs out while `stack` is open, and set earlier results aside."""

    def claim() -> None:
        stack.enter_context(folders.exclusive(folder))
        folders.set_aside(folder, media_files.earlier_results(folder))

    if not assignment.folder_suffix:
        world.join(device)
        world.from_first(claim)
    elif assignment.writes:
        claim()
