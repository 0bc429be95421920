"""One call of a pipeline, as its networks see it."""

from dataclasses import dataclass
from types import FrameType

from ..compat import diffusers_pipeline


@dataclass(frozen=True)
class PipelineCall:
    frame: FrameType  # of the pipeline's `__call__`
    has_callback: bool  # of the user's, which may change the models or the prompt's embeddings between two steps

    @property
    def is_running_here(self) -> bool:
        """Whether the current code runs inside this call: not after an interrupt, and not on another thread."""
        return diffusers_pipeline.is_on_this_stack(self.frame)

    @property
    def is_guided(self) -> bool:
        """Whether this step has a pass for the negative prompt. A callback can end that."""
        return diffusers_pipeline.is_guided(self.frame)
