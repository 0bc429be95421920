"""`image-to-text`: load, answer, time and print."""

import itertools
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import transformers

from .. import api, backends
from ..cli import flags
from ..compat import Module
from ..io import files, loading
from ..io.images import SAMPLE_IMAGE, expand_folders, is_url, load_image
from ..io.prompting import Prompter
from ..parallel import group
from ..quantization import config

RESULTS_VERSION = 1


@dataclass
class Pass:
    """One pass over all the images."""

    prompts: list[list[int]]
    answers: list[list[int]]  # up to and with the stop token
    first_token_seconds: float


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


def optimized_model(args: Namespace, **options: Any) -> Module:
    return api.optimize(load_model(args), bucket_size=args.bucket_size if args.bucket_size > 0 else None, **options)


def generate_options(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("max_new_tokens", "do_sample", "ignore_eos", "limit_hpu_graphs")}


def run(args: Namespace) -> None:
    options = flags.optimize_options(args)
    config.find(None)  # a bad FP8 config is refused before the model loads, and so is all that follows
    if args.output_dir:
        files.make_folder(args.output_dir)
    sources = expand_folders(args.image_path or [str(SAMPLE_IMAGE)])
    sources = list(itertools.islice(itertools.cycle(sources), max(len(sources), args.batch_size)))
    held = {}  # only downloads and the first batch stay in memory
    for place, source in enumerate(dict.fromkeys(sources)):
        image = load_image(source)
        if place < args.batch_size or is_url(source):
            held[source] = image
    prompter = load_prompter(args)

    def encode(own: list[str]) -> dict[str, Any]:
        rows = [[held.get(source) or load_image(source)] for source in own]
        return prompter.encode([args.prompt] * len(rows), rows, args.max_new_tokens, args.max_input_tokens)

    encode(sources[:1])
    # Timed repeats of one question must not profit from the prefix cache.
    model = optimized_model(args, tensor_parallel=True, prefix_cache=False, **options)
    backend = backends.of(model.device)
    defaults = (3, 5) if backend.accelerator or (args.warmup, args.n_iterations) != (None, None) else (0, 1)
    warmup, iterations = defaults[0] if args.warmup is None else args.warmup, args.n_iterations or defaults[1]

    transformers.set_seed(args.seed)
    for _ in range(warmup):
        _one_pass(model, sources, encode, args)
    started = time.perf_counter()
    passes = [_one_pass(model, sources, encode, args) for _ in range(iterations)]
    tokens = [sum(map(len, one.answers)) for one in passes]
    throughput = sum(tokens) / (time.perf_counter() - started)
    report, last = api.report(model), passes[-1]
    measured = api.finish_measurement(model) if report.fp8 == "measuring" else []
    if group.rank() != 0:
        return

    if args.output_dir:
        texts = [prompter.decode(prompt + answer) for prompt, answer in zip(last.prompts, last.answers, strict=True)]
        output = [[{"generated_text": text}] for text in texts]
        results = {"throughput": throughput, "output": output, "format_version": RESULTS_VERSION}
        files.write_json(f"{args.output_dir}/results.json", results)
    for source, answer in zip(sources, last.answers, strict=True):
        print(f"{source}: {prompter.decode(answer).strip()}")
    first_token = sum(one.first_token_seconds for one in passes) / iterations
    print(f"\n{flags.describe_device(report, backend)}")
    print(f"generation:    {'static' if report.fast_calls else 'stock'} loop")
    print(f"first token:   {f'{first_token:.3f} s' if report.fast_calls else 'not timed'}")
    print(f"tokens/s:      {throughput:.2f} ({tokens[-1]} tokens a pass; images and prompts are in the time)")
    if measured:
        print(f"measurements:  {measured[0].parent}")


def _one_pass(
    model: Module, sources: list[str], encode: Callable[[list[str]], dict[str, Any]], args: Namespace
) -> Pass:
    """One batch goes through `generate`. More images than that go through `generate_many`, which keeps it full."""
    times: list[float] = []
    options, prompts = {**generate_options(args), "iteration_times": times}, []

    def requests(groups: list[list[str]]) -> Iterator[dict[str, Any]]:
        for own in groups:
            inputs = encode(own)
            prompts.extend(inputs["input_ids"].tolist())
            yield inputs

    started = time.perf_counter()
    if len(sources) > args.batch_size:
        rows = requests([[source] for source in sources])
        found = dict(api.generate_many(model, rows, batch_size=args.batch_size, **options))
        answers = [found[index].tolist() for index in range(len(sources))]
    else:
        stops = model.generation_config.eos_token_id
        stops = [] if args.ignore_eos or stops is None else [stops] if isinstance(stops, int) else stops
        answers = model.generate(**next(requests([sources])), **options)[:, len(prompts[0]) :].tolist()
        answers = [row[: next((n for n, token in enumerate(row, 1) if token in stops), len(row))] for row in answers]
    return Pass(prompts, answers, time.perf_counter() - started - sum(times[1:]))
