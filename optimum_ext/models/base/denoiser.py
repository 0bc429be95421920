"""How a diffusion pipeline's networks are run in graphs."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from ... import compat

if TYPE_CHECKING:
    from diffusers import ModelMixin

KeysAndValues = list[tuple[Tensor, Tensor]]
ENCODING_PROMPT = ContextVar("encoding_prompt", default=False)  # true inside an `encode_prompt` that runs on the host


class Plan(NamedTuple):
    """What is worked out on the host, once a pipeline call."""

    tables: tuple[Tensor, ...] | None = None  # what the `rotary` module is to return
    inputs: Mapping[str, object] = {}  # in place of the caller's


class Denoiser:
    """Runs a denoiser, or another network that a pipeline calls in one piece, such as a text encoder or half of a VAE.

    In its methods, `inputs` are the keywords of the network's `forward`.
    """

    tensor_arguments: tuple[str, ...] = ("timestep",)  # numbers passed as tensors, so that no graph freezes them
    ends_step = True  # whether a lazy device should launch its work afterwards
    batches_guidance = True  # whether pipelines put both guidance passes in one batch, or else call it twice
    plan_reads_prompt = False  # if so, the plan is made again after a callback, which can write to the prompt
    plan_reads_values = False  # whether its shapes follow the inputs' values, so that blank inputs cannot stand in
    step_caches: tuple[str, ...] = ()  # those of diffusers' that keep their graphs: "first_block" and "mag"
    answers_on_host = False  # whether its output is wanted on the host

    def __init__(self, module: "ModelMixin") -> None:
        self.module = module

    @property
    def layers(self) -> list[nn.Module]:
        """Its repeated blocks, of which one of each kind is compiled. With none, it is compiled whole."""
        return compat.diffusers.repeated_blocks(self.module)

    @property
    def tower_layers(self) -> list[nn.Module]:
        """The repeated blocks of its vision tower, if it has one."""
        return []

    @property
    def rotary(self) -> nn.Module | None:
        """The module that makes its rotary tables. Its patched `forward` returns a plan's."""
        return None

    def takes(self, inputs: Mapping[str, object]) -> bool:
        """Say whether the fast path is meant for this call. Any other runs as in stock, with no warning."""
        return True

    def plan_sources(self, inputs: Mapping[str, Any]) -> tuple[object, ...]:
        """Return all that `plan` reads of the inputs. A plan is reused while these stay the same."""
        return ()

    def plan(self, inputs: Mapping[str, Any], padded: bool) -> Plan:
        """Do the work that belongs on the host. `padded` says that each new shape costs a graph."""
        return Plan()

    def run(self, forward: Callable[..., object], inputs: Mapping[str, Any]) -> object:
        """Call the network, inside a graph. `forward` is stock's."""
        return forward(**inputs)

    def finish(self, result: Any, inputs: Mapping[str, Any]) -> object:
        """Turn what `run` returned into what the caller expects."""
        return result

    def cross_attentions(self) -> list[nn.Module]:
        """List the layers whose keys and values depend on the prompt alone."""
        return []

    def project(self, text: Tensor) -> KeysAndValues:
        """Compute the keys and values of `cross_attentions` for a prompt's embeddings."""
        return []
