"""A training run from start to finish."""

import math
import secrets
import time
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from tqdm import tqdm

from .. import backends, patches
from ..errors import OptimumExtError, require
from ..io import files, loading, profiling
from ..io.images import images_in
from ..options import PatchOptions
from ..parallel import group
from . import checkpoints, data
from .recipe import Recipe
from .store import Store, check_images
from .stream import Stream, seed_for
from .trainer import Trainer, accelerator_for

METRICS_VERSION = 1


def train(kind: type[Recipe], args: Any) -> None:
    device = backends.choose(args.device)
    backend, output = backends.of(device), files.make_folder(args.output_dir)
    if args.mixed_precision == "fp16" and not backend.trains_in_fp16:
        raise OptimumExtError(f"--mixed_precision fp16 is not supported on {backend.name}. Use bf16.")
    if args.report_to == "tensorboard":
        require("tensorboard", "train")
    group.join(device)
    checkpoint, progress = checkpoints.find(output, args.resume_from_checkpoint)
    seed = group.gather(progress.get("seed", secrets.randbits(32)) if args.seed is None else args.seed)[0]
    instances = data.instances(args)
    check_images(instances)

    recipe = _recipe(kind, args, device)
    classes = _class_samples(recipe, seed) if args.with_prior_preservation else []
    stream = Stream(recipe, Store(Path(args.cache_dir or output) / "encoded"), instances, classes, seed)
    run = {"seed": seed, "samples a step": stream.per_step, "samples an epoch": stream.length, "use_ema": args.use_ema}
    run |= {"rank": args.rank, "lora_layers": args.lora_layers, "train_text_encoder": args.train_text_encoder}
    run |= {"lora_alpha": args.lora_alpha or args.rank, "ZeRO ranks": group.size() if group.under_deepspeed() else None}
    for name in run if checkpoint else ():
        if progress.get(name) != run[name]:
            raise OptimumExtError(f"Cannot resume {checkpoint}: its {name} was {progress.get(name)}, not {run[name]}.")
    start, total = progress.get("step", 0), args.max_train_steps or args.num_train_epochs * stream.steps_per_epoch
    if start > total:
        raise OptimumExtError(f"{checkpoint} is past this run's last step, {total}. Raise --max_train_steps.")
    stream.encode_all()

    with accelerator_for(args, device, on_host=not backend.accelerator) as accelerator:
        accelerator.init_trackers("optimum-ext")
        trainer = Trainer(recipe, stream, accelerator, total)
        if checkpoint:
            with loading.reading(f"the checkpoint {checkpoint}"):
                trainer.resume(checkpoint)
        if group.rank() == 0:
            print(
                f"device: {device} ({backend.card()}), {group.size()} rank(s); {total} steps; seed {seed}", flush=True
            )
        metrics = _run_steps(trainer, range(start, total), run)
        _check_weights(trainer, total)
        if group.rank() == 0:
            with trainer.best_weights(), checkpoints.publishing(output) as scratch:
                _save_result(recipe, scratch)
            if start < total:
                files.write_json(output / "speed_metrics.json", {"format_version": METRICS_VERSION, **metrics})
            print(f"saved to {output}; {metrics['train_samples_per_second']:.3g} samples/s")
        _validate(trainer, total)
        group.gather(None)


def _load(kind: type[Recipe], args: Any, dtype: Any = None, **parts: Any) -> Any:
    name = args.pretrained_model_name_or_path
    saved = loading.pipeline_class(name, args.revision)
    if saved != kind.pipeline_class:
        raise OptimumExtError(f"{name} holds a {saved}, but this command trains a {kind.pipeline_class}.")
    if args.pretrained_vae_model_name_or_path:
        parts["vae"] = loading.pretrained(
            diffusers.AutoencoderKL, args.pretrained_vae_model_name_or_path, torch.float32
        )
    return loading.pretrained(
        getattr(diffusers, saved), name, dtype, revision=args.revision, variant=args.variant, **parts
    )


def _recipe(kind: type[Recipe], args: Any, device: torch.device) -> Recipe:
    pipe = _load(kind, args, torch.float32)
    side, multiple = min(args.resolution, args.crop_resolution or args.resolution), max(8, pipe.vae_scale_factor)
    if side % multiple:
        raise OptimumExtError(f"The resolution must be a multiple of {multiple}, not {side}.")
    recipe = kind(pipe, args, device)
    if args.scheduler:
        config = pipe.scheduler.config
        pipe.scheduler = getattr(diffusers, args.scheduler).from_config(config, prediction_type=config.prediction_type)
    patches.patch(pipe, PatchOptions(not args.no_flash_attention, flash_attention_recompute=True))
    recipe.place_models()
    return recipe


def _class_samples(recipe: Recipe, seed: int) -> list[data.Sample]:
    """The class images. The untrained model generates any that are missing, each rank its share."""
    args = recipe.args
    folder = files.make_folder(args.class_data_dir)
    present = group.gather([path.name for path in images_in(folder)])[0]
    free = [n for n in range(args.num_class_images) if f"class-{n}.png" not in present]
    own = free[: max(0, args.num_class_images - len(present))][group.rank() :: group.size()]
    for start in tqdm(range(0, len(own), args.sample_batch_size), "class images", disable=group.rank() != 0 or not own):
        numbers = own[start : start + args.sample_batch_size]
        generated = recipe.generate(args.class_prompt, [seed_for(seed, "class", number) for number in numbers])
        for number, image in zip(numbers, generated, strict=True):
            with files.replacing(folder / f"class-{number}.png") as scratch:
                image.save(scratch)
    group.gather(None)
    samples = data.from_folder(args.class_data_dir, args.class_prompt)[: args.num_class_images]
    check_images(samples)
    return samples


def _run_steps(trainer: Trainer, steps: range, run: dict[str, Any]) -> dict[str, float]:
    args, recipe, output = trainer.args, trainer.recipe, Path(trainer.args.output_dir)
    began = timed_from = time.perf_counter()
    timed_steps = 0
    bar = tqdm(steps, "steps", total=steps.stop, initial=min(steps.start, steps.stop), disable=group.rank() != 0)
    with profiling.trace(output / args.logging_dir, args.profiling_warmup_steps, args.profiling_steps) as profiler:
        for step in bar:
            loss, done = trainer.step(step), step + 1
            timed_steps += 1
            profiler.step()
            if done % args.logging_step == 0 or done == steps.stop:
                mean = sum(group.gather(loss.item())) / group.size()
                if not math.isfinite(mean) and args.mixed_precision != "fp16":  # where the loss scaler skips such steps
                    raise OptimumExtError(f"The loss is {mean} at step {done}. Lower --learning_rate.")
                trainer.accelerator.log({"loss": mean, "lr": trainer.rates[0] * trainer.rate_factor(step)}, done)
                bar.set_postfix(loss=mean)
            if done - steps.start == args.throughput_warmup_steps < len(steps):
                recipe.backend.synchronize()
                timed_from, timed_steps = time.perf_counter(), 0
            if done % args.checkpointing_steps == 0:
                recipe.backend.synchronize()
                paused = time.perf_counter()
                _check_weights(trainer, done)
                with checkpoints.saving(output, {"step": done, **run}, args.checkpoints_total_limit) as scratch:
                    trainer.accelerator.save_state(str(scratch))
                    if args.rank and group.rank() == 0:
                        recipe.save_lora(scratch)
                timed_from += (time.perf_counter() - paused) * args.adjust_throughput
            if done % (trainer.stream.steps_per_epoch * args.validation_epochs) == 0 and done != steps.stop:
                _validate(trainer, done)
    ended = time.perf_counter()
    rate = timed_steps * trainer.stream.per_step / (ended - timed_from)
    return {"train_samples_per_second": rate, "train_runtime": ended - began}


def _check_weights(trainer: Trainer, step: int) -> None:
    """A diverged run must not take the place of good checkpoints or results."""
    if not all(weight.detach().cpu().isfinite().all() for weight in trainer.weights):
        raise OptimumExtError(f"The weights are not finite at step {step}, and were not saved. Lower --learning_rate.")


def _validate(trainer: Trainer, step: int) -> None:
    args, recipe = trainer.args, trainer.recipe
    if not args.validation_prompt or not args.num_validation_images or group.rank() != 0:
        return
    if args.enable_vae_tiling:  # only now, after the training images have been encoded whole
        recipe.vae.enable_tiling()
    seeds = [seed_for(trainer.stream.seed, "validation", number) for number in range(args.num_validation_images)]
    with trainer.best_weights():
        generated = [recipe.generate(args.validation_prompt, [seed])[0] for seed in seeds]
    folder = Path(args.image_save_dir or Path(args.output_dir, "validation"))
    for number, image in enumerate(generated, 1):
        with files.replacing(folder / f"step_{step}_image_{number}.png") as scratch:
            image.save(scratch)
    if args.report_to == "tensorboard":
        trainer.accelerator.get_tracker("tensorboard").log_images(
            {"validation": np.array(generated)}, step, dataformats="NHWC"
        )


def _save_result(recipe: Recipe, folder: Path) -> None:
    if recipe.args.rank:
        recipe.save_lora(folder)
        return
    # The encoders in memory may have been rounded to bf16, so the saved pipeline takes them from the base again.
    pipe = _load(type(recipe), recipe.args, torch.float32, **{recipe.denoiser_name: recipe.denoiser})
    pipe.scheduler.register_to_config(prediction_type=recipe.schedule.config.prediction_type)
    pipe.save_pretrained(folder)
