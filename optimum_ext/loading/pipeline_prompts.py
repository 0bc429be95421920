"""Keep a user's prompt as text inside a pipeline's chat template."""

import functools

from diffusers import DiffusionPipeline

from .escaping import Escaper, teach_escapes
from .pipelines import spec_of


class PromptEscaper:
    """Escapes the tokens by which a template marks its turns and its images. A prompt with none is left as it is."""

    def __init__(self, pipe: DiffusionPipeline) -> None:
        reader = getattr(pipe, "processor", None) or pipe.tokenizer
        self.tokenizer = getattr(reader, "tokenizer", reader)  # Flux 2's `tokenizer` is a processor
        self.controls: dict[int, str] = {}
        if spec_of(pipe).templates_prompts:
            template = str(reader.chat_template or "")
            self.controls = {
                token_id: token.content
                for token_id, token in self.tokenizer.added_tokens_decoder.items()
                if len(token.content.strip()) > 1 and (token.special or token.content in template)
            }

    @functools.cached_property
    def _escaper(self) -> Escaper:
        """It is made at first need, since it changes the tokenizer, which may be saved before that."""
        teach_escapes(self.tokenizer)
        return Escaper(self.tokenizer, self.controls, ())

    def __call__(self, prompt: str) -> str:
        if not any(token in prompt for token in self.controls.values()):
            return prompt
        return self._escaper.texts([prompt])[0]
