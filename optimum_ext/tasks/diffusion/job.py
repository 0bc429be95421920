"""`text-to-image`: plan the images, generate them in batches, and write each as it is finished."""

import contextlib
import json
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL.PngImagePlugin import PngInfo
from tqdm import tqdm

from ... import api, backends
from ...backends.base import Backend
from ...compat import accepts
from ...errors import OptimumExtError, warn
from ...graphs import manifest, saved
from ...io import files, folders, profiling
from ...parallel import group
from ...quantization.config import find as find_fp8_config
from ..device import describe_device
from . import pipelines

RESULTS_VERSION = 1
_MOST_IMAGES = 10_000_000
_RESULT = re.compile(r"image_\d+(_rank\d+)?\.png|results(_rank\d+)?\.json")
_TEXTS = ("prompts_2", "negative_prompts", "negative_prompts_2")


@dataclass(frozen=True, kw_only=True)
class TextToImageConfig(pipelines.PipelineConfig):
    prompts: list[str]
    prompts_file: str | None
    prompts_2: list[str] | None
    negative_prompts: list[str] | None
    negative_prompts_2: list[str] | None
    num_images_per_prompt: int
    batch_size: int
    seed: int
    quant_mode: str | None
    quant_config: str | None
    distributed: bool
    graph_dir: str | None
    throughput_warmup_steps: int
    profiling_warmup_steps: int
    profiling_steps: int
    output_type: str
    image_save_dir: str
    pipeline_save_dir: str | None


def plan(config: TextToImageConfig) -> list[dict[str, Any]]:
    """Every image of the whole job, each with its seed and its texts under the pipeline's keywords."""
    prompts = files.read_lines(config.prompts_file, "prompts file") if config.prompts_file else config.prompts
    columns = {"prompt": prompts}
    for flag in _TEXTS:
        if texts := getattr(config, flag):
            if len(texts) not in (1, len(prompts)):
                raise OptimumExtError(
                    f"--{flag} has {len(texts)} texts for {len(prompts)} prompts. Give 1, or one each."
                )
            columns[flag.replace("prompts", "prompt")] = texts * (len(prompts) // len(texts))
    each = config.num_images_per_prompt
    if len(prompts) * each > _MOST_IMAGES:
        raise OptimumExtError(f"{len(prompts) * each:,} images are past the limit of {_MOST_IMAGES:,}. Split the job.")
    return [
        {"seed": config.seed + k, **{key: texts[k // each] for key, texts in columns.items()}}
        for k in range(len(prompts) * each)
    ]


class Meter:
    """A step callback that moves the progress bar and the profiler, and restarts the clock after the warm-up."""

    def __init__(self, bar: tqdm, backend: Backend, warmup: int, profiler: Any) -> None:
        self.bar, self.backend, self.warmup, self.profiler = bar, backend, warmup, profiler
        self.steps = self.rows = 0
        self.done = 0.0  # images, in fractions
        self.starts = [(time.perf_counter(), 0.0)]

    def __call__(self, pipe: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        self.steps += 1
        self.done += self.rows / pipe.num_timesteps
        self.bar.update(min(self.done, self.bar.total) - self.bar.n)
        self.profiler.step()
        if self.steps == self.warmup:
            self.backend.synchronize()
            self.starts.append((time.perf_counter(), self.done))
        return {}

    def throughput(self) -> float:
        started, before = self.starts[-1 if self.steps > self.warmup else 0]
        return (self.done - before) / (time.perf_counter() - started)


def run(config: TextToImageConfig) -> None:
    options, work, images = config.optimize_options(), plan(config), pipelines.images(config)
    device = backends.choose(config.device)
    backend, rank, ranks = backends.of(device), group.rank(), group.size()
    if config.graph_dir and backend.saves == "packages" and config.graphs == "auto":
        options["graphs"] = "compile"
    quant_config = find_fp8_config(config.quant_config or False)
    if quant_config and config.quant_mode and quant_config.measuring != (config.quant_mode == "measure"):
        raise OptimumExtError(f"--quant_mode {config.quant_mode} disagrees with the mode in {quant_config.path}.")
    sharded = group.under_deepspeed() and not config.distributed
    suffix, ending = (
        "" if sharded or ranks == 1 else f"_rank{rank}",
        f"_{rank}" if config.distributed and ranks > 1 else "",
    )
    if not sharded:
        unit = config.num_images_per_prompt if config.distributed else 1
        share = group.part(len(work) // unit, rank, ranks)
        work = work[share.start * unit : share.stop * unit]
    writes = rank == 0 or not sharded
    folder = files.make_folder(f"{Path(config.image_save_dir)}{ending}")

    pipe = pipelines.load(config, options["dtype"])
    shared = pipelines.settings(config)
    for key in [*shared, *(key for key in (work[0] if work else ()) if key != "seed")]:
        if not accepts(pipe.__call__, key):
            raise OptimumExtError(f"{type(pipe).__name__} takes no {key}. Drop that flag.")
    if config.pipeline_save_dir and (rank == 0 or ending):
        with folders.publishing(files.make_folder(f"{Path(config.pipeline_save_dir)}{ending}")) as scratch:
            pipe.save_pretrained(scratch)
    api.optimize(pipe, tensor_parallel=sharded, quant_config=config.quant_config or False, **options)
    if config.graph_dir:
        saved.runtimes_of(pipe)  # refuses now what could not be saved afterwards
    if config.graph_dir and (Path(config.graph_dir) / manifest.NAME).exists():
        api.load_graphs(pipe, config.graph_dir)
    built = api.report(pipe).graphs_built

    described = {"model": config.model_name_or_path, "scheduler": type(pipe.scheduler).__name__, **shared}
    described |= {"dtype": api.report(pipe).dtype, "lora": config.lora_id, "lora_scale": config.lora_scale}
    padded, names = options["graphs"] != "off" or backend.lazy, []
    layout = "{l_bar}{bar}| {n:.1f}/{total} images [{elapsed}<{remaining}]"
    blanked = []
    with contextlib.ExitStack() as stack:
        _take_over(folder, stack, device, is_shared=not ending)
        bar = stack.enter_context(tqdm(total=len(work), disable=rank != 0, bar_format=layout))
        profiler = stack.enter_context(profiling.trace(folder, config.profiling_warmup_steps, config.profiling_steps))
        meter = Meter(bar, backend, config.throughput_warmup_steps, profiler)
        for start in range(0, len(work), config.batch_size):
            rows = work[start : start + config.batch_size]
            meter.rows = len(rows)
            filler = rows[-1:] * (config.batch_size - len(rows)) if padded and start else []
            generated = _generate(pipe, rows + filler, images, {**shared, "output_type": config.output_type}, meter)
            for number, (row, image) in enumerate(zip(rows, generated.images, strict=False), start + 1):
                if config.output_type == "pil" and writes:
                    names.append(f"image_{number}{suffix}.png")
                    _write(folder / names[-1], image, row, described)
                    if (flagged := getattr(generated, "nsfw_content_detected", None)) and flagged[number - start - 1]:
                        blanked.append(names[-1])
        throughput = meter.throughput()

    report = api.report(pipe)
    if quant_config and quant_config.measuring:
        api.finish_measurement(pipe)
    if config.graph_dir and (sharded or rank == 0) and (report.graphs_built > built or report.mode == "lazy"):
        api.save_graphs(pipe, config.graph_dir)
    if writes:
        results = {"format_version": RESULTS_VERSION, "throughput": throughput, "images": names, "settings": described}
        results |= {"device": report.device, "mode": report.mode, "graphs_built": report.graphs_built}
        results["blanked"] = blanked
        files.write_json(folder / f"results{'' if ending or rank == 0 else suffix}.json", results)
    if blanked:
        warn(f"The safety checker blanked {len(blanked)} image(s), which the results list.")
    if rank == 0:
        print(f"{len(names)} image(s) in {folder}\n\n{describe_device(report, backend)}")
        print(f"images/s:      {throughput:.3f}")


def _take_over(folder: Path, stack: contextlib.ExitStack, device: torch.device, is_shared: bool) -> None:
    """Keep other runs out while `stack` is open, and set earlier results aside."""

    def take() -> None:
        stack.enter_context(folders.exclusive(folder))
        folders.set_aside(folder, [path.name for path in sorted(folder.iterdir()) if _RESULT.fullmatch(path.name)])

    if is_shared:
        group.join(device)
        group.from_first(take)
    else:
        take()


def _generate(
    pipe: Any, rows: list[dict[str, Any]], images: dict[str, Any], shared: dict[str, Any], meter: Meter
) -> Any:
    texts = {key: [row[key] for row in rows] for key in rows[0] if key != "seed"}
    generators = [torch.Generator().manual_seed(row["seed"]) for row in rows]
    repeated = {key: [image] * len(rows) for key, image in images.items()}
    return pipelines.call(pipe, **texts, **repeated, **shared, generator=generators, callback_on_step_end=meter)


def _write(path: Path, image: Any, row: dict[str, Any], settings: dict[str, Any]) -> None:
    notes = PngInfo()
    for key, value in {**row, "settings": json.dumps(settings)}.items():
        notes.add_itxt(key, str(value))
    with files.replacing(path) as scratch:
        image.save(scratch, pnginfo=notes)
