"""Turning questions and images into a vision-language model's inputs."""

from typing import Any

from PIL.Image import Image

from ..errors import OptimumExtError

_MAX_CHARACTERS_A_TOKEN = 64  # a prompt past this many for each place in the context is refused untokenized


class Prompter:
    def __init__(self, processor: Any, config: Any, options: dict[str, Any] | None = None) -> None:
        if not hasattr(processor, "image_processor"):
            raise OptimumExtError(f"This {config.model_type} model takes no images. Choose a LLaVA-style model.")
        self.processor, self.tokenizer, self.options = processor, processor.tokenizer, options or {}
        self.context = config.get_text_config().max_position_embeddings
        self.image_token = str(getattr(processor, "image_token", "<image>"))
        self.tokenizer.padding_side = "left"
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token

    def text(self, prompt: str | None, images: int) -> str:
        """Apply the chat template. Images follow the text, unless it marks their places with the image token."""
        templated = self.processor.chat_template is not None
        if prompt is None:
            prompt = "Describe what is shown in this image?" if templated else "What is shown in this image?"
        if len(prompt) > self.context * _MAX_CHARACTERS_A_TOKEN:
            raise OptimumExtError(f"The prompt is far past the model's context of {self.context} tokens. Shorten it.")
        pieces = prompt.split(self.image_token)
        if len(pieces) - 1 not in (0, images):
            raise OptimumExtError(f"The prompt has {len(pieces) - 1} {self.image_token} marks for {images} images.")
        if not templated:
            return prompt if len(pieces) > 1 else f"User:{self.image_token * images}\n{prompt}\nAssistant:"
        content: list[dict[str, str]] = []
        for piece in pieces + [""] * (images + 1 - len(pieces)):
            content += [{"type": "text", "text": piece}] * bool(piece) + [{"type": "image"}]
        conversation = [{"role": "user", "content": content[:-1]}]
        return self.processor.apply_chat_template(conversation, add_generation_prompt=True)

    def encode(
        self, prompts: list[str | None], images: list[list[Image]], new_tokens: int, pad_to: int | None = None
    ) -> dict[str, Any]:
        texts = [self.text(prompt, len(own)) for prompt, own in zip(prompts, images, strict=True)]
        options: dict[str, Any] = {"padding": True, "return_tensors": "pt"}
        if self.tokenizer.bos_token and texts[0].startswith(self.tokenizer.bos_token):
            options["add_special_tokens"] = False
        try:
            inputs = dict(
                self.processor(text=texts, images=images if any(images) else None, **{**options, **self.options})
            )
        except (ValueError, TypeError, KeyError, ZeroDivisionError) as error:
            raise OptimumExtError(f"The model's processor refuses this input: {error}") from error
        length = inputs["input_ids"].shape[1]
        if length + new_tokens > self.context:
            raise OptimumExtError(
                f"The prompt's {length} tokens and {new_tokens} new ones pass the model's context of {self.context}. "
                "Shorten the prompt, or lower --max_new_tokens."
            )
        if pad_to and pad_to > length:
            ids = {name: inputs[name].tolist() for name in ("input_ids", "attention_mask")}
            inputs.update(self.tokenizer.pad(ids, padding="max_length", max_length=pad_to, return_tensors="pt"))
        return inputs

    def decode(self, ids: Any) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)
