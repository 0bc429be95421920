"""What `verify` finds, its verdict, and its JSON."""

import dataclasses
import math
from dataclasses import dataclass

from ...io.json_types import Json, JsonObject

FORMAT_VERSION = 1


@dataclass
class Pair:
    """One figure for this package, and for stock in the same precision. Both are measured against the reference."""

    ours: float
    stock: float


@dataclass
class Timing:
    seconds: float
    count: int  # of the tokens, embeddings or images made
    device: str
    settings: str


@dataclass
class Difference:
    """Where two answers part."""

    token: int  # counted from 1
    after: str  # the text that they share
    stock: str  # the text from there on
    ours: str
    margin: float | None  # between stock's two best logits there; None if one of the answers has ended
    is_near_tie: bool  # whether the logits' error is enough to swap the two


@dataclass
class AnswerPair:
    name: str
    stock: str
    ours: str
    difference: Difference | None


@dataclass
class AnswerFigures:
    same: int
    answers: list[AnswerPair]
    tokens: int  # whose logits were compared
    top_1_agreement: Pair
    kl_divergence: Pair  # in nats a token


@dataclass
class EmbeddingFigures:
    lowest_cosine: Pair
    mean_cosine: Pair
    images_ranked: int  # 0 without both images and texts
    same_best_text: int  # the images whose closest text is the one that stock finds


@dataclass
class StepCacheFigures:
    """This package with a step cache, against this package without one."""

    speedup: float
    lowest_psnr: float
    skipped_steps: int


@dataclass
class ImageFigures:
    lowest_psnr: Pair  # in dB; infinite for equal images
    step_cache: StepCacheFigures | None = None


Figures = AnswerFigures | EmbeddingFigures | ImageFigures


@dataclass
class SampleError:
    name: str
    error: Pair


@dataclass
class Findings:
    task: str
    model: str
    precision: str
    ranks: int
    reference: str
    num_inputs: int  # from which the samples were taken
    samples: list[SampleError]
    error: Pair  # of the worst sample
    fp8_rounding_error: float | None  # of the reference, with the quantized layers rounded to FP8
    allowed_error: float
    figures: Figures
    unit: str  # what the timings count
    stock_timings: list[Timing]  # the fastest first
    our_timing: Timing
    slow_path: list[str]  # the reasons for leaving the fast path
    notes: list[str]

    @property
    def speedup(self) -> float:
        """Our speed over stock's best. If the answers differ in length, the lower of that by time and by tokens."""
        stock, ours = self.stock_timings[0], self.our_timing
        return stock.seconds / ours.seconds * min(1, ours.count / stock.count)

    @property
    def disagreement(self) -> str | None:
        """Why the precision does not explain the results, or None if it does."""
        if not self.error.ours <= self.allowed_error:
            worst = max(self.samples, key=lambda sample: sample.error.ours)
            return (
                f"the error is {self.error.ours:.1e} on {worst.name}, "
                f"where {self.precision} explains up to {self.allowed_error:.1e}"
            )
        for pair in self.figures.answers if isinstance(self.figures, AnswerFigures) else ():
            if pair.difference and not pair.difference.is_near_tie:
                return f"the answer to {pair.name} differs at token {pair.difference.token}, which is no near tie"
        return None

    @property
    def verdict(self) -> str:
        if self.disagreement:
            return f"FAIL: it does not agree with stock: {self.disagreement}."
        stock_device = self.stock_timings[0].device
        where = "" if stock_device == self.our_timing.device else f" as stock on the {stock_device}"
        agrees = f"it agrees with stock within what {self.precision} explains"
        return f"PASS: {agrees}, and is {self.speedup:.2f} times as fast{where}."

    def as_json(self) -> JsonObject:
        summary = {"agrees": self.disagreement is None, "verdict": self.verdict, "speedup": self.speedup}
        content = {"format_version": FORMAT_VERSION, **summary, **dataclasses.asdict(self)}
        return {name: _finite(value) for name, value in content.items()}


def _finite(value: Json) -> Json:
    """Replace infinities and NaN, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
