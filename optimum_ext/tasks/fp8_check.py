"""`fp8 check`: both models read the answers that bf16 gave, so one early difference does not hide the rest."""

import functools
import json
import re
from argparse import Namespace
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from .. import api
from ..cli import flags
from ..errors import OptimumExtError
from ..graphs.trees import moved
from ..io import files
from ..io.images import SAMPLE_IMAGE, expand_folders, load_image
from ..quantization.config import Config
from . import image_to_text

FORMAT_VERSION = 1


def run(args: Namespace, config: Config) -> None:
    if config.measuring:
        raise OptimumExtError(f'{config.path} measures. fp8 check needs a config whose "mode" is "QUANTIZE".')
    options = {**flags.optimize_options(args), "graphs": "off", "prefix_cache": False}
    sources = expand_folders(args.image_path or [str(SAMPLE_IMAGE)])
    prompter = image_to_text.load_prompter(args)
    quantized = api.optimize(image_to_text.load_model(args), quant_config=config.path, **options)
    reference = api.optimize(image_to_text.load_model(args), quant_config=False, **options)
    layers = [name for name in api.report(quantized).quantized if hasattr(quantized.get_submodule(name), "weight")]
    errors: dict[str, list[Tensor]] = defaultdict(list)

    def compare(name: str, module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        # The FP8 layer gets bf16's input, so this is its own error and not what it inherits.
        difference = quantized.get_submodule(name)(*inputs).float() - output.float()
        errors[name].append(difference.norm() / output.float().norm().clamp(min=1e-12))

    agreed, divergence, total = 0, 0.0, 0
    for source in sources:
        inputs = prompter.encode([args.prompt], [[load_image(source)]], args.max_new_tokens)
        sequence = reference.generate(**inputs, max_new_tokens=args.max_new_tokens, do_sample=False)
        count = sequence.shape[1] - inputs["input_ids"].shape[1]
        answer = sequence[:, -count:]  # an image token in it would be taken for an image's place
        answer[answer == reference.config.image_token_id] = prompter.tokenizer.pad_token_id
        inputs |= {"input_ids": sequence[:, :-1], "attention_mask": torch.ones_like(sequence[:, :-1])}
        hooks = [reference.get_submodule(n).register_forward_hook(functools.partial(compare, n)) for n in layers]
        with torch.no_grad():
            exact, coarse = (
                model(**moved(inputs, model.device), logits_to_keep=count, use_cache=False)
                .logits[0]
                .float()
                .log_softmax(-1)
                for model in (reference, quantized)
            )
        for hook in hooks:
            hook.remove()
        agreed += int((exact.argmax(-1) == coarse.argmax(-1)).sum())
        divergence += float((exact.exp() * (exact - coarse)).sum())
        total += count

    means = {name: float(torch.stack(values).mean()) for name, values in errors.items()}
    worst = sorted(means, key=means.__getitem__, reverse=True)[: args.worst]
    blocklist = dict(config.settings.get("blocklist", {}))
    blocklist["names"] = [*blocklist.get("names", []), *(f"^{re.escape(name)}$" for name in worst)]
    print(f"device:          {api.report(quantized).device}")
    print(f"top-1 agreement: {agreed / total:.1%} of {total} tokens, over {len(sources)} image(s)")
    print(f"KL divergence:   {divergence / total:.4f} nats a token")
    print("worst layers, by relative error:", *(f"  {means[name]:.3f}  {name}" for name in worst), sep="\n")
    print(f'To keep them in bf16, put this in the config:\n  "blocklist": {json.dumps(blocklist)}')
    if args.json:
        figures = {"agreement": agreed / total, "kl_divergence": divergence / total, "tokens": total}
        files.write_json(
            args.json, {"format_version": FORMAT_VERSION, **figures, "layers": means, "blocklist": blocklist}
        )
