"""Turn a client's messages and tools into the model's inputs, through its chat template."""

import contextlib
import functools
import re
from collections import Counter
from typing import Any, NamedTuple

import pydantic_core

from ...errors import OptimumExtError
from ...loading.chat_template import ContentPart, Message
from ...loading.escaping import Escaper, strings_in, teach_escapes
from ...loading.prompter import MAX_CHARACTERS_PER_TOKEN, Media, ModelInputs, Prompter
from ..protocol import ApiError, TextPart, log_once
from .chat_request import ChatMessage, Conversation, Tool, ToolCall
from .markup import Markup
from .sampling_request import too_long

_KINDS = {"image_url": "image", "video_url": "video"}  # OpenAI's name for a part: a chat template's


class EncodedChat(NamedTuple):
    text: str
    inputs: ModelInputs


class MessageEncoder:
    def __init__(self, prompter: Prompter) -> None:
        """Collect the model's control tokens, and teach the prompter's tokenizer to read escapes."""
        self.prompter, self.markup = prompter, Markup.of(prompter)
        tokenizer = prompter.tokenizer
        teach_escapes(tokenizer)
        template = str(prompter.processor.chat_template)
        named = [value for name, value in vars(prompter.processor).items() if name.endswith("_token") and value]
        placeholders = {prompter.image_token, *map(str, named)}
        controls = {
            token_id: token.content
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or token.content in placeholders or (token.content.strip() and token.content in template)
        }
        error = functools.partial(ApiError, param="messages")
        self.escaper = Escaper(tokenizer, controls, placeholders, error)
        # An earlier answer keeps the tokens that a model writes, and loses only those that make turns.
        framing = " ".join([template, *self._sample_chats(), *placeholders, *map(str, self._boundaries())])
        marks = self.markup.marks(with_calls=True)
        structure = {key: token for key, token in controls.items() if token in framing and token not in marks}
        self.answer_escaper = Escaper(tokenizer, structure, placeholders, error)

    def _boundaries(self) -> list[str | None]:
        tokenizer = self.prompter.tokenizer
        return [tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token]

    def _sample_chats(self) -> list[str]:
        """Format a few chats, since a template may put a role's token together from pieces."""
        texts = []
        for roles in (["user"], ["system", "user"], ["user", "assistant", "user"], ["user", "assistant", "tool"]):
            turns: list[Message] = [{"role": role, "content": [{"type": "text", "text": "a"}]} for role in roles]
            with contextlib.suppress(OptimumExtError):
                texts.append(self.prompter.template.format(turns) if self.prompter.has_template else "")
        return texts

    def check_length(self, characters: int, field: str) -> None:
        """Refuse a text that cannot fit, before it is tokenized."""
        if characters > self.prompter.max_model_len * MAX_CHARACTERS_PER_TOKEN:
            raise too_long(self.prompter.max_model_len, f"{characters:,} characters, which is far past that", field)

    def encode(self, chat: Conversation, tools: list[Tool], media: Media) -> EncodedChat:
        """Encode a chat, in which the model is shown these tools."""
        definitions = [_definition(tool) for tool in tools]
        self.check_length(
            sum(map(len, strings_in([definitions, chat.chat_template_kwargs, *map(_texts, chat.messages)]))), "messages"
        )
        options = self._template_options(chat)
        called = {call.id: call.function.name for message in chat.messages for call in message.tool_calls}
        turns = [self._to_message(message, called.get(message.tool_call_id)) for message in chat.messages]
        if not self.prompter.has_template:
            text = self._without_template(turns)
        else:
            if definitions:
                options["tools"] = self.escaper.json(definitions)
            text = self._format(chat, turns, options)
        return EncodedChat(text, self.prompter.process([text], [media]))

    def _template_options(self, chat: Conversation) -> dict[str, Any]:
        options, takes = dict(chat.chat_template_kwargs), self.prompter.template.takes
        if chat.reasoning_effort and takes("reasoning_effort"):
            options.setdefault("reasoning_effort", chat.reasoning_effort)
        elif chat.reasoning_effort and takes("enable_thinking"):
            options.setdefault("enable_thinking", chat.reasoning_effort != "none")
        elif chat.reasoning_effort and (self.markup.reasoning or chat.reasoning_effort != "none"):
            message = "reasoning_effort is not supported by this model, whose chat template has no switch for it."
            raise ApiError(message, "reasoning_effort", code="unsupported_parameter")
        if options.get("enable_thinking") is False and not (takes("enable_thinking") or self.markup.reasoning):
            del options["enable_thinking"]  # the model never reasons
        for name in options:
            if not takes(name):
                message = f"chat_template_kwargs has {name[:100]}, which this model's chat template does not take."
                raise ApiError(message, "chat_template_kwargs", code="unsupported_parameter")
        return dict(zip(options, self.escaper.json(list(options.values())), strict=True))

    def _to_message(self, message: ChatMessage, function_name: str | None) -> Message:
        escaper = self.answer_escaper if message.role == "assistant" else self.escaper
        texts = iter(escaper.texts([part.text for part in message.content if isinstance(part, TextPart)]))
        content: list[ContentPart] = [
            {"type": "text", "text": next(texts)} if isinstance(part, TextPart) else {"type": _KINDS[part.type]}
            for part in message.content
        ]
        more = {
            "name": message.name or function_name,
            "reasoning_content": message.reasoning_content or message.reasoning,
            "tool_calls": list(map(_to_call, message.tool_calls)),
            "tool_call_id": message.tool_call_id,
        }
        turn = self.escaper.json({name: value for name, value in more.items() if value})
        return {**turn, "role": "system" if message.role == "developer" else message.role, "content": content}

    def _format(self, chat: Conversation, turns: list[Message], options: dict[str, Any]) -> str:
        """Apply the template. Content that was sent as a string reaches it as one, unless it takes only parts."""
        as_sent = {index for index, message in enumerate(chat.messages) if message.is_plain_text}

        def formatted(turns: list[Message], as_text: set[int]) -> str:
            return self.prompter.template.format(turns, chat.add_generation_prompt, options, as_text)

        # Some templates pass over a role that they do not know. A marker in each part shows that.
        marked = [_with_markers(turn, index) for index, turn in enumerate(turns)]
        with contextlib.suppress(OptimumExtError):
            if as_sent and not _unplaced(marked, sample := formatted(marked, as_sent)):
                _check_names(marked, sample)
                return formatted(turns, as_sent)
        sample = formatted(marked, set())
        for index in _unplaced(marked, sample):
            if not (turns[index]["role"] == "system" and turns[-1]["role"] == "tool"):
                raise ApiError(f"The model's chat template has no place for messages.{index}.", "messages")
            log_once("The chat template leaves the system message out after a tool's result.")
        _check_names(marked, sample)
        return formatted(turns, set())

    def _without_template(self, turns: list[Message]) -> str:
        if [turn["role"] for turn in turns] != ["user"]:
            raise ApiError("This model has no chat template, so it takes one message, from the user.", "messages")
        parts = turns[0]["content"]
        text = "".join(part.get("text", "") for part in parts)
        num_images = [part["type"] for part in parts].count("image")
        return self.prompter.format_without_template(text, num_images)


def _marker(index: int, field: str) -> str:
    return f"zq{field}{index}qz"


def _with_markers(turn: Any, index: int) -> Any:
    """Copy a turn, with a marker after each text, each call's name, and its own name."""
    mark = _marker(index, "text")
    marked = {
        **turn,
        "content": [{**part, "text": part["text"] + mark} if "text" in part else part for part in turn["content"]],
    }
    if "tool_calls" in turn:
        named = {"name": _marker(index, "call")}
        marked["tool_calls"] = [{**call, "function": call["function"] | named} for call in turn["tool_calls"]]
    if "name" in turn and turn["role"] != "tool":
        marked["name"] = _marker(index, "name")
    return marked


def _unplaced(turns: list[Any], text: str) -> list[int]:
    """List the marked turns that a text lacks. Llama's and Mistral's templates drop the words beside a call."""
    found = Counter(re.findall(r"zq(?:text|call)\d+qz", text))

    def is_placed(index: int, turn: Any) -> bool:
        if "tool_calls" in turn:
            return found[_marker(index, "call")] >= len(turn["tool_calls"])
        num_texts = sum("text" in part for part in turn["content"])
        wanted = min(num_texts, 1) if turn["role"] == "assistant" else num_texts  # the others may be its reasoning
        return found[_marker(index, "text")] >= wanted

    return [index for index, turn in enumerate(turns) if not is_placed(index, turn)]


def _check_names(turns: list[Any], text: str) -> None:
    if any(turn.get("name", "") not in text for turn in turns if turn["role"] != "tool"):
        log_once("The chat template has no place for a message's name, so the model does not see it.")


def _texts(message: ChatMessage) -> list[object]:
    """List all of a message that may reach the prompt as text."""
    calls = [call.model_dump() for call in message.tool_calls]
    parts = [part.text for part in message.content if isinstance(part, TextPart)]
    return [parts, calls, message.name, message.reasoning_content, message.reasoning, message.tool_call_id]


def _definition(tool: Tool) -> dict[str, Any]:
    return {"type": "function", "function": tool.function.model_dump(exclude_unset=True)}


def _to_call(call: ToolCall) -> dict[str, Any]:
    """Return a call as chat templates take it, with an object for its arguments."""
    try:
        arguments = pydantic_core.from_json(call.function.arguments.strip() or "{}", allow_inf_nan=False)
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise ApiError(f"The arguments of the call of {call.function.name[:100]} must be a JSON object.", "messages")
    own_id = {} if call.id is None else {"id": call.id}
    return {**own_id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
