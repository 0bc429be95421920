"""diffusers' step caches, under graphs.

A step cache skips a denoiser's blocks when a step is like the last, and adds what they added then: their residual.
diffusers' hooks decide that in the middle of `forward`, where a graph would freeze one answer. So they are bypassed.
Each graph here is the whole `forward` with some blocks left out, and the host decides between graphs.
The settings and the state stay in the hooks, so `enable_cache`, `cache_context` and `disable_cache` work as ever.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compat import diffusers_caches as hooks
from ..compat.diffusers_caches import Streams
from ..errors import Fallback
from ..forward_context import get_forward_context, set_forward_context
from ..parallel import context_parallel
from ..patches import record

Arguments = tuple[object, ...]  # of `denoise`
RunGraph = Callable[..., Any]  # calls a function through the graph cache
# Stands in for a block, given its inputs and a function that computes it.
RunBlock = Callable[[nn.Module, Streams, Callable[[], Streams]], Streams]


class StepCache:
    kind: str

    def __init__(self, model: nn.Module, blocks: list[nn.Module], denoise: Callable[..., object]) -> None:
        self.model, self.blocks, self.denoise = model, blocks, denoise
        self.first, self.last = blocks[0], blocks[-1]

    @property
    def is_enabled(self) -> bool:
        return hooks.kind_of(hooks.hook_of(self.first)) == self.kind

    @property
    def knows_its_pass(self) -> bool:
        """Whether the caller has named the guidance pass. Each has a state of its own, so two ranks can share them."""
        return hooks.state_of(self.first) is not None

    @property
    def state(self) -> Any:
        if (state := hooks.state_of(self.first)) is None:
            raise Fallback("it has a step cache, and its caller sets no cache_context")
        return state

    def forget(self) -> None:
        hooks.forget_states(self.first)

    def step(self, run: RunGraph, arguments: Arguments) -> tuple[object, bool]:
        """Return the denoiser's result, and whether the step was skipped."""
        raise NotImplementedError

    def warm_up(self, run: RunGraph, arguments: Arguments) -> object:
        """Build the graphs for both kinds of step, and return a result."""
        raise NotImplementedError

    def _forward(self, arguments: Arguments, run_block: RunBlock) -> object:
        """Run the denoiser with `run_block` in place of each block, inside any hook that splits the block's tokens."""
        context = get_forward_context()

        def run_layer(block: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
            def compute() -> Streams:
                return hooks.output_streams(block, (context.run_layer or _run_plainly)(block, args, kwargs))

            return hooks.as_output(block, run_block(block, hooks.input_streams(block, args, kwargs), compute))

        with hooks.bypassed(self.blocks), set_forward_context(context._replace(run_layer=run_layer)):
            return self.denoise(*arguments)


def _run_plainly(block: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return record.stock(block, "forward")(*args, **kwargs)


def _each(operation: Callable[[Tensor, Tensor], Tensor], left: Streams, right: Streams) -> Streams:
    text = None if left[1] is None or right[1] is None else operation(left[1], right[1])
    return operation(left[0], right[0]), text


class FirstBlock(NamedTuple):
    output: Streams
    residual: Tensor
    change: Tensor | None  # of the residual since the last full step, as a share of it


class FirstBlockCache(StepCache):
    """Runs the first block, and skips the others if its residual has hardly changed. Reading that is one host read."""

    kind = "first_block"

    def step(self, run: RunGraph, arguments: Arguments) -> tuple[object, bool]:
        state = self.state
        result, first = run(self.first_block, arguments, state.head_block_residual, state.tail_block_residuals)
        if first.change is not None and first.change.item() <= hooks.hook_of(self.first).threshold:
            return result, True
        result, state.tail_block_residuals = run(self.other_blocks, arguments, first.output)
        state.head_block_residual = first.residual
        return result, False

    def warm_up(self, run: RunGraph, arguments: Arguments) -> object:
        _, first = run(self.first_block, arguments, None, None)
        _, residuals = run(self.other_blocks, arguments, first.output)
        return run(self.first_block, arguments, first.residual, residuals)[0]

    def first_block(
        self, arguments: Arguments, earlier_residual: Tensor | None, other_residuals: Streams | None
    ) -> tuple[object, FirstBlock]:
        """Run a skipped step, and return with its result what decides whether that is to be used."""
        found = []

        def run_block(block: nn.Module, inputs: Streams, compute: Callable[[], Streams]) -> Streams:
            if block is not self.first:
                return inputs
            output = compute()
            residual = output[0] - inputs[0]
            change = None if earlier_residual is None else self._change(residual, earlier_residual)
            found.append(FirstBlock(output, residual, change))
            return output if other_residuals is None else _each(torch.add, other_residuals, output)

        return self._forward(arguments, run_block), found[0]

    def _change(self, residual: Tensor, earlier: Tensor) -> Tensor:
        means = torch.stack([(residual - earlier).abs().mean(), earlier.abs().mean()])
        difference, size = context_parallel.summed(self.model, means)  # so that all ranks decide alike
        return difference / size

    def other_blocks(self, arguments: Arguments, first_output: Streams) -> tuple[object, Streams]:
        """Run a full step from the first block's output, and return with its result the other blocks' residuals."""
        residuals = []

        def run_block(block: nn.Module, inputs: Streams, compute: Callable[[], Streams]) -> Streams:
            if block is self.first:
                return first_output
            output = compute()
            if block is self.last:
                residuals.append(_each(torch.sub, output, first_output))
            return output

        return self._forward(arguments, run_block), residuals[0]


class MagCache(StepCache):
    """Skips all blocks while the error that its table of ratios predicts stays small. It reads nothing back."""

    kind = "mag"

    def step(self, run: RunGraph, arguments: Arguments) -> tuple[object, bool]:
        state, config = self.state, hooks.hook_of(self.first).config
        is_skipped = _may_skip(state, config)
        if is_skipped:
            result = run(self.no_blocks, arguments, state.previous_residual)
        else:
            result, state.previous_residual = run(self.all_blocks, arguments)
        state.step_index += 1
        if state.step_index >= config.num_inference_steps:
            state.reset()
        return result, is_skipped

    def warm_up(self, run: RunGraph, arguments: Arguments) -> object:
        _, residual = run(self.all_blocks, arguments)
        return run(self.no_blocks, arguments, residual)

    def no_blocks(self, arguments: Arguments, residual: Tensor) -> object:
        def run_block(block: nn.Module, inputs: Streams, compute: Callable[[], Streams]) -> Streams:
            return (inputs[0] + residual, inputs[1]) if block is self.first else inputs

        return self._forward(arguments, run_block)

    def all_blocks(self, arguments: Arguments) -> tuple[object, Tensor]:
        """Run a full step, and return with its result the residual of the image's tokens."""
        image = SimpleNamespace()

        def run_block(block: nn.Module, inputs: Streams, compute: Callable[[], Streams]) -> Streams:
            if block is self.first:
                image.before = inputs[0]
            output = compute()
            image.after = output[0]
            return output

        result = self._forward(arguments, run_block)
        return result, image.after[:, -image.before.shape[1] :] - image.before  # Flux 2 has put its text in front


def _may_skip(state: Any, config: Any) -> bool:
    """Add this step to MagCache's estimate of the error, which starts again from a full step."""
    if state.step_index < int(config.retention_ratio * config.num_inference_steps + 0.5):
        return False
    if state.step_index < len(config.mag_ratios):
        state.accumulated_ratio *= config.mag_ratios[state.step_index]
    state.accumulated_err += abs(1.0 - state.accumulated_ratio)
    state.accumulated_steps += 1
    is_small = state.accumulated_err <= config.threshold and state.accumulated_steps <= config.max_skip_steps
    if is_small and state.previous_residual is not None:
        return True
    state.accumulated_ratio, state.accumulated_err, state.accumulated_steps = 1.0, 0.0, 0
    return False


STEP_CACHES = {cache.kind: cache for cache in (FirstBlockCache, MagCache)}
