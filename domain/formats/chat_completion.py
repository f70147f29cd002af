"""Reads the responses of an OpenAI-compatible server: whole, or as a stream of chunks."""

from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import AliasChoices, BeforeValidator, Field, ValidationError

from domain.values import Value


def _text_of(content: Any) -> Any:
    """Some servers send a list of parts, of which only those of the type `text` are the reply."""
    if isinstance(content, list):
        parts = (part for part in content if isinstance(part, dict) and part.get("type") == "text")
        content = "".join(str(part.get("text") or "") for part in parts)
    return content.replace("\0", "") if isinstance(content, str) else content


_Content = Annotated[str | None, BeforeValidator(_text_of)]


class _Message(Value):
    content: _Content = None
    refusal: _Content = None
    reasoning_content: Any = None  # llama.cpp's name
    reasoning: Any = None  # Ollama's and vLLM's


class _Choice(Value):
    message: _Message = Field(default=_Message(), validation_alias=AliasChoices("message", "delta"))
    finish_reason: str | None = None


class _TokenDetails(Value):
    reasoning_tokens: int | None = None


class _Usage(Value):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    completion_tokens_details: _TokenDetails | None = None


class Chunk(Value):
    """One event of a stream. A whole response is read as a stream's only chunk."""

    choices: tuple[_Choice, ...] | None = None
    usage: _Usage | None = None
    error: Any = None

    @property
    def has_message(self) -> bool:
        return any("message" in choice.model_fields_set for choice in self.choices or ())


class Completion(Value):
    """What a server has answered so far. A count of tokens is 0 if it gave none."""

    text: str = ""
    finish_reason: str | None = None
    reasoned: bool = False  # apart from `text`
    input_tokens: int = 0
    output_tokens: int = 0  # with the reasoning
    reasoning_tokens: int = 0

    def extended(self, chunk: Chunk) -> Self:
        changes: dict[str, Any] = {}
        if chunk.choices:
            choice = chunk.choices[0]
            message = choice.message
            changes["text"] = self.text + (message.content or message.refusal or "")
            changes["finish_reason"] = choice.finish_reason or self.finish_reason
            if message.reasoning_content or message.reasoning:
                changes["reasoned"] = True
        if usage := chunk.usage:
            changes["input_tokens"] = usage.prompt_tokens or 0
            changes["output_tokens"] = usage.completion_tokens or 0
            details = usage.completion_tokens_details
            if details and details.reasoning_tokens:
                changes["reasoning_tokens"] = details.reasoning_tokens
                changes["reasoned"] = True
        return self.model_copy(update=changes)


def error_message(body: str) -> str:
    """The message of an error in OpenAI's format, or else the whole body."""
    with suppress(ValidationError):
        error = Chunk.model_validate_json(body).error
        if isinstance(error, dict) and isinstance(message := error.get("message"), str):
            return f"{message.rstrip('.')}."
    return body
