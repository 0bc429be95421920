"""`image-to-text --output_file`: answer any number of rows, and carry on after a kill."""

import contextlib
import copy
import itertools
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from tqdm import tqdm

from ... import api, backends
from ...errors import OptimumExtError
from ...generation.many import generate_many
from ...io import files, prefetch
from ...io.images import SAMPLE_IMAGE, expand_folders, load_image
from ...parallel import group
from .. import image_to_text
from ..device import describe_device
from ..image_to_text import ImageToTextConfig
from . import job_files
from .job_files import Answers, Row


def run(config: ImageToTextConfig) -> int:
    assert config.output_file is not None
    options = config.optimize_options()
    sources = [] if config.input_file else expand_folders(config.image_path or [str(SAMPLE_IMAGE)])
    next(job_files.rows(config.input_file, sources), None)  # an unreadable input is refused before any output is made
    group.join(backends.choose(config.device))
    settings = (config.prompt, config.max_new_tokens, config.processor_kwargs, config.do_sample, config.ignore_eos)
    name = Path(config.model_name_or_path)
    job = job_files.digest(str(name.resolve() if name.is_dir() else name), *settings, *filter(None, [config.lora_id]))
    with contextlib.closing(Answers(Path(config.output_file), job)) as answers:
        done = group.gather(answers.claim() if group.rank() == 0 else None)[0]
        sharded = group.under_deepspeed()

        def pending() -> Iterator[Row]:
            rows = (row for row in job_files.rows(config.input_file, sources) if row.key not in done)
            return rows if sharded else itertools.islice(rows, group.rank(), None, group.size())

        total = sum(1 for _ in pending())
        if not any(group.gather(total)):
            if group.rank() == 0:
                print(f"Nothing is left to do: {config.output_file} holds {len(done)} row(s).")
            return 0
        prompter = image_to_text.load_prompter(config)
        model = image_to_text.optimized_model(config, tensor_parallel=sharded, **options)
        transformers.set_seed(config.seed)
        started = time.perf_counter()
        with tqdm(total=total, unit="row", disable=group.rank() != 0) as bar:
            counts = _answer(
                model, prompter, pending(), config, answers if group.rank() == 0 or not sharded else None, bar
            )
        counts = counts if sharded else sum(group.gather(counts), Counter())
    throughput = counts["tokens"] / (time.perf_counter() - started)
    report = api.report(model)
    if report.fp8 == "measuring":
        api.finish_measurement(model)
    if group.rank() != 0:
        return 0
    if config.output_dir:
        results = {
            "throughput": throughput,
            "output": config.output_file,
            "format_version": image_to_text.RESULTS_VERSION,
        }
        files.write_json(f"{config.output_dir}/results.json", results)
    print(f"{config.output_file}: {counts['answered']} answered, {counts['failed']} failed, {len(done)} done before")
    print(f"\n{describe_device(report, backends.of(model.device))}\ntokens/s:      {throughput:.2f}")
    return int(not counts["answered"] and not done)


def _answer(
    model: Any, prompter: Any, rows: Iterator[Row], config: ImageToTextConfig, answers: Answers | None, bar: tqdm
) -> Counter[str]:
    counts: Counter[str] = Counter()
    in_flight: dict[int, Row] = {}
    numbers, local = itertools.count(), threading.local()

    def prepare(row: Row) -> dict[str, Any]:
        if row.fault:
            raise OptimumExtError(row.fault)
        if not hasattr(local, "prompter"):  # a tokenizer is not safe to share between threads
            local.prompter = copy.deepcopy(prompter)
        limit, prompt = (
            row.fields.get("max_new_tokens") or config.max_new_tokens,
            row.fields.get("prompt") or config.prompt,
        )
        return {
            **local.prompter.encode([prompt], [list(map(load_image, row.images))], limit),
            "max_new_tokens": limit,
        }

    def write(row: Row, **outcome: Any) -> None:
        if answers:
            answers.add(row, **outcome)
        counts.update({"failed" if "error" in outcome else "answered": 1, "tokens": outcome.get("tokens", 0)})
        bar.update()

    def requests() -> Iterator[dict[str, Any]]:
        for row, future in prefetch.ahead(prepare, rows, config.batch_size):
            try:
                inputs = future.result()
            except OptimumExtError as error:
                write(row, error=str(error))
                continue
            in_flight[next(numbers)] = row
            yield inputs

    def refused(index: int, error: OptimumExtError) -> None:
        write(in_flight.pop(index), error=str(error))

    for index, tokens in generate_many(
        model, requests(), config.batch_size, image_to_text.generate_options(config), refused
    ):
        write(in_flight.pop(index), answer=prompter.decode(tokens).strip(), tokens=len(tokens))
    return counts
