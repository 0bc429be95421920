"""`image-to-text`: load, answer, time and print."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from .. import api, backends
from ..io import files
from ..io.images import SAMPLE_IMAGE, expand_folders, is_url, load_image
from ..io.prompting import Prompter
from ..parallel import group
from ..quantization.config import find as find_fp8_config
from . import vlms
from .device import DeviceConfig, describe_device

RESULTS_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class QuestionConfig(DeviceConfig):
    model_name_or_path: str
    token: str | None = None
    lora_id: str | None = None
    image_path: list[str] | None = None
    prompt: str | None = None
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    max_new_tokens: int = 100


@dataclass(frozen=True, kw_only=True)
class ImageToTextConfig(QuestionConfig):
    max_input_tokens: int | None
    batch_size: int
    input_file: str | None
    output_file: str | None
    warmup: int | None
    n_iterations: int | None
    bucket_size: int
    limit_hpu_graphs: bool
    ignore_eos: bool
    do_sample: bool
    seed: int
    output_dir: str | None


@dataclass
class Pass:
    """One pass over all the images."""

    prompts: list[list[int]]
    answers: list[list[int]]  # up to and with the stop token
    first_token_seconds: float


def load_prompter(config: QuestionConfig) -> Prompter:
    return vlms.load_prompter(config.model_name_or_path, config.processor_kwargs, token=config.token)


def load_model(config: QuestionConfig) -> PreTrainedModel:
    if not config.lora_id:
        return vlms.load_model(config.model_name_or_path, token=config.token)
    dtype = torch.bfloat16 if config.bf16 else torch.float32  # a narrower checkpoint would round the adapter away
    return vlms.merged(
        vlms.load_model(config.model_name_or_path, dtype, token=config.token), config.lora_id, config.token
    )


def optimized_model(config: ImageToTextConfig, **options: Any) -> PreTrainedModel:
    return api.optimize(
        load_model(config), bucket_size=config.bucket_size if config.bucket_size > 0 else None, **options
    )


def generate_options(config: ImageToTextConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in ("max_new_tokens", "do_sample", "ignore_eos", "limit_hpu_graphs")}


def run(config: ImageToTextConfig) -> None:
    options = config.optimize_options()
    find_fp8_config(None)  # a bad FP8 config is refused before the model loads, and so is all that follows
    if config.output_dir:
        files.make_folder(config.output_dir)
    sources = expand_folders(config.image_path or [str(SAMPLE_IMAGE)])
    sources = list(itertools.islice(itertools.cycle(sources), max(len(sources), config.batch_size)))
    held = {}  # only downloads and the first batch stay in memory
    for place, source in enumerate(dict.fromkeys(sources)):
        image = load_image(source)
        if place < config.batch_size or is_url(source):
            held[source] = image
    prompter = load_prompter(config)

    def encode(own: list[str]) -> dict[str, Any]:
        rows = [[held.get(source) or load_image(source)] for source in own]
        return prompter.encode([config.prompt] * len(rows), rows, config.max_new_tokens, config.max_input_tokens)

    encode(sources[:1])
    # Timed repeats of one question must not profit from the prefix cache.
    model = optimized_model(config, tensor_parallel=True, prefix_cache=False, **options)
    backend = backends.of(model.device)
    defaults = (3, 5) if backend.accelerator or (config.warmup, config.n_iterations) != (None, None) else (0, 1)
    warmup, iterations = defaults[0] if config.warmup is None else config.warmup, config.n_iterations or defaults[1]

    transformers.set_seed(config.seed)
    for _ in range(warmup):
        _one_pass(model, sources, encode, config)
    started = time.perf_counter()
    passes = [_one_pass(model, sources, encode, config) for _ in range(iterations)]
    tokens = [sum(map(len, one.answers)) for one in passes]
    throughput = sum(tokens) / (time.perf_counter() - started)
    report, last = api.report(model), passes[-1]
    measured = api.finish_measurement(model) if report.fp8 == "measuring" else []
    if group.rank() != 0:
        return

    if config.output_dir:
        texts = [prompter.decode(prompt + answer) for prompt, answer in zip(last.prompts, last.answers, strict=True)]
        output = [[{"generated_text": text}] for text in texts]
        results = {"throughput": throughput, "output": output, "format_version": RESULTS_VERSION}
        files.write_json(f"{config.output_dir}/results.json", results)
    for source, answer in zip(sources, last.answers, strict=True):
        print(f"{source}: {prompter.decode(answer).strip()}")
    first_token = sum(one.first_token_seconds for one in passes) / iterations
    print(f"\n{describe_device(report, backend)}")
    print(f"generation:    {'static' if report.fast_calls else 'stock'} loop")
    print(f"first token:   {f'{first_token:.3f} s' if report.fast_calls else 'not timed'}")
    print(f"tokens/s:      {throughput:.2f} ({tokens[-1]} tokens a pass; images and prompts are in the time)")
    if measured:
        print(f"measurements:  {measured[0].parent}")


def _one_pass(
    model: PreTrainedModel, sources: list[str], encode: Callable[[list[str]], dict[str, Any]], config: ImageToTextConfig
) -> Pass:
    """One batch goes through `generate`. More images than that go through `generate_many`, which keeps it full."""
    times: list[float] = []
    options, prompts = {**generate_options(config), "iteration_times": times}, []

    def requests(groups: list[list[str]]) -> Iterator[dict[str, Any]]:
        for own in groups:
            inputs = encode(own)
            prompts.extend(inputs["input_ids"].tolist())
            yield inputs

    started = time.perf_counter()
    if len(sources) > config.batch_size:
        rows = requests([[source] for source in sources])
        found = dict(api.generate_many(model, rows, batch_size=config.batch_size, **options))
        answers = [found[index].tolist() for index in range(len(sources))]
    else:
        stops = model.generation_config.eos_token_id
        stops = [] if config.ignore_eos or stops is None else [stops] if isinstance(stops, int) else stops
        answers = model.generate(**next(requests([sources])), **options)[:, len(prompts[0]) :].tolist()
        answers = [row[: next((n for n, token in enumerate(row, 1) if token in stops), len(row))] for row in answers]
    return Pass(prompts, answers, time.perf_counter() - started - sum(times[1:]))
