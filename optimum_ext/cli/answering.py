"""`image-to-text`: load, answer, time and print."""

import itertools
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import transformers

from .. import api, backends, files, images, loading
from ..compat import Module
from ..parallel import group
from ..prompting import Prompter
from ..quantization import config
from . import flags

RESULTS_VERSION = 1


@dataclass
class Pass:
    """One pass over all the pictures."""

    texts: list[str] = field(default_factory=list)  # prompts included
    answers: list[str] = field(default_factory=list)
    tokens: int = 0
    first_token_seconds: float | None = None


def load_prompter(args: Namespace) -> Prompter:
    name = args.model_name_or_path
    described = loading.pretrained(transformers.AutoConfig, name, token=args.token)
    processor = loading.pretrained(transformers.AutoProcessor, name, token=args.token)
    return Prompter(processor, described, args.processor_kwargs)


def load_model(args: Namespace) -> Module:
    # In the checkpoint's own dtype the weights stay mapped from its file, which ranks share until they have sharded.
    return loading.pretrained(
        transformers.AutoModelForImageTextToText, args.model_name_or_path, "auto", token=args.token
    )


def run(args: Namespace) -> None:
    options = flags.optimize_options(args)
    quant_config = config.find(None)
    if args.output_dir:
        files.make_folder(args.output_dir)
    sources = images.expand(args.image_path or [str(images.SAMPLE)])
    sources = list(itertools.islice(itertools.cycle(sources), max(len(sources), args.batch_size)))
    # Every picture is checked before the model loads. Only downloads and the first batch stay in memory.
    held = {}
    for place, source in enumerate(dict.fromkeys(sources)):
        picture = images.load(source)
        if place < args.batch_size or images.is_url(source):
            held[source] = picture
    prompter = load_prompter(args)

    def batches() -> Iterator[dict[str, Any]]:
        for start in range(0, len(sources), args.batch_size):
            rows = [[held.get(source) or images.load(source)] for source in sources[start : start + args.batch_size]]
            yield prompter.encode([args.prompt] * len(rows), rows, args.max_new_tokens, args.max_input_tokens)

    next(batches())  # refuses a prompt past the context
    bucket_size = args.bucket_size if args.bucket_size > 0 else None
    # Timed repeats of one question must not profit from the prefix cache.
    model = api.optimize(load_model(args), tensor_parallel=True, bucket_size=bucket_size, prefix_cache=False, **options)
    backend = backends.of(model.device)
    defaults = (3, 5) if backend.accelerator or (args.warmup, args.n_iterations) != (None, None) else (0, 1)
    warmup, iterations = defaults[0] if args.warmup is None else args.warmup, args.n_iterations or defaults[1]

    transformers.set_seed(args.seed)
    for _ in range(warmup):
        _one_pass(model, prompter, batches(), args)
    started = time.perf_counter()
    passes = [_one_pass(model, prompter, batches(), args) for _ in range(iterations)]
    throughput = sum(one.tokens for one in passes) / (time.perf_counter() - started)
    measured = api.finish_measurement(model) if quant_config and quant_config.measuring else []
    if group.rank() != 0:
        return

    if args.output_dir:
        output = [[{"generated_text": text}] for text in passes[-1].texts]
        results = {"throughput": throughput, "output": output, "format_version": RESULTS_VERSION}
        files.write_json(f"{args.output_dir}/results.json", results)
    for source, answer in zip(sources, passes[-1].answers, strict=True):
        print(f"{source}: {answer}")
    report = api.report(model)
    first_token = sum(one.first_token_seconds or 0 for one in passes) / iterations
    print(f"\n{flags.describe_device(report, backend)}")
    print(f"generation:    {'static' if report.fast_calls else 'stock'} loop")
    print(f"first token:   {f'{first_token:.3f} s' if first_token else 'not timed'}")
    print(f"tokens/s:      {throughput:.2f} ({passes[-1].tokens} tokens a pass; pictures and prompts are in the time)")
    if measured:
        print(f"measurements:  {measured[0].parent}")


def _one_pass(model: Module, prompter: Prompter, batches: Iterator[dict[str, Any]], args: Namespace) -> Pass:
    stops = model.generation_config.eos_token_id
    stops = [] if args.ignore_eos or stops is None else [stops] if isinstance(stops, int) else stops
    result = Pass()
    for inputs in batches:
        times: list[float] = []
        started = time.perf_counter()
        sequences = model.generate(
            **inputs, max_new_tokens=args.max_new_tokens, do_sample=args.do_sample, ignore_eos=args.ignore_eos,
            limit_hpu_graphs=args.limit_hpu_graphs, iteration_times=times,
        )  # fmt: skip
        if times and result.first_token_seconds is None:
            result.first_token_seconds = time.perf_counter() - started - sum(times[1:])
        width = inputs["input_ids"].shape[1]
        for row in sequences.tolist():
            end = next((place + 1 for place in range(width, len(row)) if row[place] in stops), len(row))
            result.texts.append(prompter.decode(row[:end]))
            result.answers.append(prompter.decode(row[width:end]).strip())
            result.tokens += end - width
    return result
