"""The seam between a diffusion pipeline's networks and their graphs."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

if TYPE_CHECKING:
    from diffusers import ModelMixin

KeysAndValues = list[tuple[Tensor, Tensor]]
ENCODING_PROMPT = ContextVar("encoding_prompt", default=False)  # true inside an `encode_prompt` that runs on the host


class Plan(NamedTuple):
    """What is worked out on the host, once a pipeline call."""

    tables: tuple[Tensor, ...] | None = None  # what the `rotary` module is to return
    inputs: Mapping[str, Any] = {}  # in place of the caller's


class Denoiser:
    """A denoiser, or another network that a pipeline calls in one piece, such as a text encoder or half of a VAE."""

    tensor_arguments: tuple[str, ...] = ("timestep",)  # numbers passed as tensors, so that no graph freezes them
    ends_step = True  # whether a lazy device should launch its work afterwards
    batches_guidance = True  # whether pipelines put both guidance passes in one batch, or else call it twice
    plan_reads_prompt = False  # which a callback can write to
    answers_on_host = False

    def __init__(self, module: "ModelMixin") -> None:
        self.module = module

    @property
    def layers(self) -> list[nn.Module]:
        """Its repeated blocks, of which one is compiled. With none, it is compiled whole."""
        return []

    @property
    def rotary(self) -> nn.Module | None:
        """The module that makes its rotary tables. Its patched `forward` returns a plan's."""
        return None

    def takes(self, inputs: dict[str, Any]) -> bool:
        """Whether this is a call that it is meant for. Any other is stock's, with no warning."""
        return True

    def plan_sources(self, inputs: dict[str, Any]) -> tuple[Any, ...]:
        """All that `plan` reads of the inputs."""
        return ()

    def plan(self, inputs: dict[str, Any], padded: bool) -> Plan:
        """With `padded`, a new shape is expensive."""
        return Plan()

    def run(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        """In a graph. `forward` is stock's."""
        return forward(**inputs)

    def finish(self, result: Any, inputs: dict[str, Any]) -> Any:
        """From what `run` gave to what the caller of `inputs` expects."""
        return result

    def cross_attentions(self) -> list[nn.Module]:
        """The layers whose keys and values depend on the prompt alone."""
        return []

    def project(self, text: Tensor) -> KeysAndValues:
        """Those layers' keys and values."""
        return []
