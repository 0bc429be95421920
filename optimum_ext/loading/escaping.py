"""Keep a special token that a user typed from being read as one.

A tokenizer looks for special tokens first and normalizes afterwards. So each one in a text gets an escape character
inside it, which the normalizer then takes out: the model reads the very characters that were typed, as ordinary tokens.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tokenizers import normalizers
from transformers import PreTrainedTokenizerBase

from ..errors import OptimumExtError

_REMOVED_ESCAPE = "\ufdd0"  # a noncharacter, which Unicode keeps for such uses
_KEPT_ESCAPE = "\u200b"  # a zero-width space, for a tokenizer that would still find the token; the model reads this one


def teach_escapes(tokenizer: PreTrainedTokenizerBase) -> None:
    """Add a step that removes escapes to a tokenizer."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        steps = [normalizers.Replace(_REMOVED_ESCAPE, "")]
        if backend.normalizer is not None:
            steps.append(backend.normalizer)
        backend.normalizer = normalizers.Sequence(steps)


class Escaper:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        controls: Mapping[int, str],
        placeholders: Iterable[str],
        error: Callable[[str], OptimumExtError] = OptimumExtError,
    ) -> None:
        """Escape these control tokens, by id, and a processor's placeholders, which need not be tokens."""
        self.tokenizer = tokenizer
        self.error = error
        self.escapes = (_REMOVED_ESCAPE, _KEPT_ESCAPE) if hasattr(tokenizer, "backend_tokenizer") else (_KEPT_ESCAPE,)
        self.control_ids = controls.keys() - {tokenizer.unk_token_id}
        tokens = {token for token in (*controls.values(), *placeholders) if len(token.strip()) > 1}
        self.token_prefixes = {token[:length] for token in tokens for length in range(1, len(token))}
        self.max_token_length = max(map(len, tokens))
        self.pattern = re.compile(f"(?=(?:{'|'.join(map(re.escape, tokens))}))(.)", re.DOTALL)

    def texts(self, texts: list[str]) -> list[str]:
        """Escape texts that may be joined, with the first escape character that hides every control token."""
        if not texts:
            return []
        for escape in self.escapes:
            escaped = [self._escape(text.replace(_REMOVED_ESCAPE, ""), escape) for text in texts]
            joined = {"".join(escaped), "".join(map(str.strip, escaped))}  # as a template may join them
            token_ids = self.tokenizer(list(joined), add_special_tokens=False, verbose=False).input_ids
            if all(map(self.control_ids.isdisjoint, token_ids)):
                return escaped
        raise self.error("A text holds what this model can read only as one of its special tokens.")

    def json(self, value: Any) -> Any:
        """Escape every key and string in a JSON value."""
        return _with_strings(value, iter(self.texts(list(strings_in(value)))))

    def _escape(self, text: str, escape: str) -> str:
        """Put `escape` after the first character of each control token in the text.

        The start of a token at the text's end is escaped too, since the next text could complete it.
        """
        text = self.pattern.sub(rf"\1{escape}", text)
        end = len(text.rstrip())
        for start in range(end - 1, max(end - self.max_token_length, -1), -1):
            if text[start:end] in self.token_prefixes:
                return f"{text[: start + 1]}{escape}{text[start + 1 :]}"
        return text


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from strings_in([[key, item] for key, item in value.items()])
    elif isinstance(value, list):
        for item in value:
            yield from strings_in(item)


def _with_strings(value: object, strings: Iterator[str]) -> object:
    if isinstance(value, str):
        return next(strings)
    if isinstance(value, dict):
        return {next(strings): _with_strings(item, strings) for item in value.values()}
    return [_with_strings(item, strings) for item in value] if isinstance(value, list) else value
