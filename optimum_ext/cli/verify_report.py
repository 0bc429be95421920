"""`verify`'s findings, as text."""

from collections.abc import Iterator

from ..tasks.verify.findings import AnswerFigures, EmbeddingFigures, Findings, ImageFigures, Pair, Timing

_EXCERPT = 40  # characters on each side of a difference
_VALUES = {"image-to-text": "logits", "clip": "embeddings", "text-to-image": "pixels"}


def describe(findings: Findings) -> str:
    return "\n".join(_lines(findings))


def _lines(findings: Findings) -> Iterator[str]:
    figures = findings.figures
    yield _labelled("model", findings.model)
    yield _labelled("sample", f"{len(findings.samples)} of {findings.num_inputs} input(s)")
    if isinstance(figures, AnswerFigures):
        yield from _answer_lines(figures)
    if isinstance(figures, EmbeddingFigures) and figures.images_ranked:
        yield _labelled("best text", f"stock's for {figures.same_best_text} of {figures.images_ranked} image(s)")

    yield ""
    yield _columns(f"against {findings.reference}", "optimum-ext", f"stock in {findings.precision.split()[-1]}")
    yield _row(f"error of the {_VALUES[findings.task]}", findings.error, ".1e")
    if findings.fp8_rounding_error is not None:
        yield _columns("  with stock rounded to FP8", "", f"{findings.fp8_rounding_error:.1e}")
    yield _columns("  allowed", f"{findings.allowed_error:.1e}", "")
    if isinstance(figures, AnswerFigures):
        yield _row("KL divergence, nats a token", figures.kl_divergence, ".1e")
        yield _row(f"top-1 agreement, {figures.tokens} tokens", figures.top_1_agreement, ".1%")
    elif isinstance(figures, ImageFigures):
        yield _row("lowest PSNR, dB", figures.lowest_psnr, ".1f")
    else:
        yield _row("lowest cosine", figures.lowest_cosine, ".6f")
        yield _row("mean cosine", figures.mean_cosine, ".6f")

    yield ""
    yield _labelled("stock", _time(findings.stock_timings[0], findings.unit))
    yield _labelled("optimum-ext", _time(findings.our_timing, findings.unit))
    if isinstance(figures, ImageFigures) and (cache := figures.step_cache):
        yield _labelled("step cache", f"{cache.skipped_steps} step(s) skipped; all figures above are without it")
        yield _labelled("  speed-up", f"{cache.speedup:.2f} times, against no cache")
        yield _labelled("  lowest PSNR", f"{cache.lowest_psnr:.1f} dB, against no cache")
    for reason in findings.slow_path:
        yield _labelled("slow path", reason)
    if not findings.slow_path:
        yield _labelled("fast path", "all the way")
    for note in findings.notes:
        yield _labelled("note", note)
    yield ""
    yield findings.verdict


def _answer_lines(figures: AnswerFigures) -> Iterator[str]:
    yield _labelled("answers", f"{figures.same} of {len(figures.answers)} are the same as stock's")
    differing = [(pair.name, pair.difference) for pair in figures.answers if pair.difference]
    if not differing:
        return
    name, difference = differing[0]
    yield _labelled("first differs", f"{name}, at token {difference.token}, after {difference.after[-_EXCERPT:]!r}")
    yield _labelled("  stock", repr(difference.stock[:_EXCERPT]))
    yield _labelled("  optimum-ext", repr(difference.ours[:_EXCERPT]))
    if difference.margin is not None:
        yield _labelled("  margin", f"{difference.margin:.3g}, between stock's two best logits")


def _labelled(label: str, text: str) -> str:
    return f"{label + ':':<15}{text}"


def _columns(label: str, ours: str, stock: str) -> str:
    return f"{label:<33}{ours:<14}{stock}".rstrip()


def _row(label: str, pair: Pair, number_format: str) -> str:
    return _columns(label, format(pair.ours, number_format), format(pair.stock, number_format))


def _time(timing: Timing, unit: str) -> str:
    return f"{timing.seconds:.3f} s for {timing.count} {unit} on {timing.device} ({timing.settings})"
