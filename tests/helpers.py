"""What several test files do alike."""

import contextlib
import copy
import resource
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import optimum_ext
from optimum_ext.backends.native import ops
from optimum_ext.runtime.base import Runtime
from optimum_ext.testing import samples


def optimized(model, device, **options):
    """An fp32 copy on `device`, which leaves `model` as the stock reference."""
    return optimum_ext.optimize(copy.deepcopy(model), device=device, **{"dtype": torch.float32, **options})


def assert_generates_as_stock(fast, stock, inputs, **options):
    options.setdefault("max_new_tokens", 12)
    before = optimum_ext.report(fast).fast_calls
    torch.manual_seed(3)
    expected = stock.generate(**inputs, **options)
    torch.manual_seed(3)
    assert fast.generate(**inputs, **options).tolist() == expected.tolist()
    assert optimum_ext.report(fast).fast_calls == before + 1
    return expected[:, inputs["input_ids"].shape[1] :]


def assert_logits_as_stock(fast, stock, inputs, steps=3):
    """Tokens alone would hide a small error."""
    before = optimum_ext.report(fast).fast_calls
    options = {"max_new_tokens": steps, "min_new_tokens": steps, "output_logits": True, "return_dict_in_generate": True}
    ours, expected = (torch.stack(model.generate(**inputs, **options).logits) for model in (fast, stock))
    assert samples.error(ours, expected) < 1e-5 and optimum_ext.report(fast).fast_calls == before + 1


def assert_samples_as_stock(fast, stock, truncation, rows=16, **drafts):
    """A chi-square test of how often stock's first choice is drawn, its second, and so on."""
    prompt, vocab_size = torch.arange(3, 9)[None], stock.config.vocab_size
    settings = {"do_sample": True, "eos_token_id": None, "repetition_penalty": 1.5, **truncation}
    drawn = fast.generate(prompt, **settings, **drafts, max_new_tokens=64, num_return_sequences=rows, seed=0)
    assert optimum_ext.report(fast).fast_calls == 1 and len(drawn.unique(dim=0)) == rows
    observed, expected = torch.zeros(2, vocab_size)
    settings |= {"max_new_tokens": 1, "return_dict_in_generate": True, "output_scores": True}
    for length in range(prompt.shape[1], drawn.shape[1]):
        ids, tokens = drawn[:, :length], drawn[:, length, None]
        probs = stock.generate(ids, attention_mask=torch.ones_like(ids), **settings).scores[0].softmax(1)
        assert probs.gather(1, tokens).min() > 0
        observed += (probs > probs.gather(1, tokens)).sum(1).bincount(minlength=vocab_size)
        expected += probs.sort(descending=True).values.sum(0)
    assert chi_square_p_value(observed, expected) > 1e-3


def chi_square_p_value(observed, expected):
    """Compare counts that fall from the first bin on. The rare ones at the end share a bin."""
    last = int((expected >= 20).sum()) - 1
    observed, expected = (torch.cat([bins[:last], bins[last:].sum()[None]]) for bins in (observed, expected))
    statistic = ((observed - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(torch.tensor(last / 2), statistic / 2)


def answers_to(fast, groups):
    """Send these groups to the engine together, and return each one's outputs."""
    runtime = Runtime.of(fast)
    all_answers = [runtime.submit(group) for group in groups]
    outputs = [[] for _ in groups]
    for answers, own in zip(all_answers, outputs, strict=True):
        while not answers.is_finished:
            runtime.wait([answers])
            own += runtime.collect(answers)
        runtime.close_answers(answers)
        assert answers.error is None
    return outputs


def pool_bytes(model, tokens):
    """The `kv_cache_bytes` of this many tokens in fp32. One block of them is reserved."""
    layers = model.get_decoder().layers
    return tokens * 2 * 4 * sum(layer.self_attn.k_proj.out_features for layer in layers)


class Product(NamedTuple):
    rows: int
    inputs: int
    outputs: int


class Products(TorchDispatchMode):
    """Inside `with`, list the products with a weight that torch or a native kernel runs. `after` gets each."""

    def __init__(self, after=lambda product: None):
        super().__init__()
        self.seen, self.after = [], after

    def __enter__(self):
        self.native_call, ops._call = ops._call, self._call_native
        return super().__enter__()

    def __exit__(self, *error):
        ops._call = self.native_call
        return super().__exit__(*error)

    def _note(self, *sizes):
        self.seen.append(Product(*sizes))
        self.after(self.seen[-1])

    def _call_native(self, name, first, *rest):
        self.native_call(name, first, *rest)
        if name == "project":
            self._note(rest[-1], first.width, first.outputs)
        elif name == "run_layer":
            for projection in (first.qkv, first.output, first.gate_up, first.down):
                self._note(rest[0].num_tokens, projection.width, projection.outputs)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if name in ("mm", "addmm", "linear"):
            hidden = args[1] if name == "addmm" else args[0]
            self._note(hidden[..., 0].numel(), hidden.shape[-1], result.shape[-1])
        return result


def draw(pipe, seed=0, **options):
    defaults = {"prompt": "a cat", "num_inference_steps": 4, "output_type": "pt"}
    if "Sana" in type(pipe).__name__:
        defaults |= {"use_resolution_binning": False, "complex_human_instruction": None, "height": 32, "width": 32}
    if "Sana" in type(pipe).__name__ or "Flux" in type(pipe).__name__:
        defaults = {"height": 16, "width": 16, "max_sequence_length": 12, **defaults}
    if "QwenImage" in type(pipe).__name__:
        defaults |= {"height": 16, "width": 16, "negative_prompt": options.get("prompt", "a cat")[::-1][:2]}
    if "ZImage" in type(pipe).__name__:
        defaults |= {"height": 16, "width": 16}
    if "Wan" in type(pipe).__name__:
        defaults |= {"height": 32, "width": 32, "num_frames": 5}
    options = {**defaults, "generator": torch.Generator().manual_seed(seed), **options}
    options["prompt"] = copy.copy(options["prompt"])  # Z-Image writes its template into a list
    pipe.set_progress_bar_config(disable=True)
    torch.manual_seed(seed)  # some ControlNet pipelines encode their image without the generator
    return torch.as_tensor(pipe(**options)[0]).cpu()


def assert_draws_as_stock(fast, stock, **options):
    before, expected = optimum_ext.report(fast).fast_calls, draw(stock, **options)
    assert samples.error(draw(fast, **options), expected) < 1e-4 and optimum_ext.report(fast).fast_calls > before
    return expected


@contextlib.contextmanager
def files_limited_to(size):
    """Make the system refuse every write past this many bytes of a file, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with mock.patch("sys.dont_write_bytecode", True):  # or an import could leave half a .pyc
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
