"""Chats in the shapes of OpenAI's API."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from domain.chat.conversation import MAX_MESSAGES, Conversation, Message, Reply
from domain.chat.params import StoppingWord, StoppingWords
from domain.values import Name, Text, Value


def _text_of(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        raise ValueError("only text is supported")
    return "\n".join(str(part.get("text", "")) for part in content)


class Turn(Value):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Text, BeforeValidator(_text_of)] = ""
    name: Name | None = None


class StreamOptions(Value):
    include_usage: bool = False


class CompletionRequest(Value):
    """Fields that are left out keep the submission's own values. Unknown ones are ignored."""

    model: Name = Field(description="A submission's id.")
    messages: tuple[Turn, ...] = Field(min_length=1, max_length=MAX_MESSAGES)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stop: StoppingWord | StoppingWords | None = None
    seed: int | None = None
    n: int | None = Field(default=None, ge=1, le=8)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    tools: list[Any] | None = Field(default=None, description="Not supported.")
    response_format: dict[str, Any] | None = Field(default=None, description="Only text.")

    @field_validator("tools", "response_format")
    @classmethod
    def _unsupported(cls, value: Any) -> Any:
        """To ignore these would give an answer that the caller cannot use."""
        if value and value != {"type": "text"}:
            raise ValueError("is not supported")
        return value

    @property
    def conversation(self) -> Conversation:
        """System messages become the persona. A `name` names the user or the character."""
        named = {turn.role: turn.name for turn in self.messages if turn.name}
        chat = Conversation(
            memory="\n".join(t.content for t in self.messages if t.role in ("system", "developer")),
            bot_name=named.get("assistant", "Bot"),
            user_name=named.get("user", "You"),
        )
        senders = {"user": "user", "assistant": chat.bot_name}
        said = (
            Message(sender=senders[t.role], message=t.content)
            for t in self.messages
            if t.role in senders
        )
        return chat.model_copy(update={"chat_history": tuple(said)})

    @property
    def changes(self) -> dict[str, Any]:
        """To the submission's generation parameters."""
        same = {"temperature", "presence_penalty", "frequency_penalty"}
        changes = self.model_dump(include=same) | {
            "top_p": None if self.top_p is None else max(self.top_p, 1e-6),
            "max_output_tokens": self.max_completion_tokens or self.max_tokens,
            "stopping_words": [self.stop] if isinstance(self.stop, str) else self.stop,
        }
        return {name: value for name, value in changes.items() if value is not None}


class Said(Value):
    role: Literal["assistant"] = "assistant"
    content: str


class Choice(Value):
    index: int
    message: Said
    finish_reason: Literal["stop", "length"]


class Usage(Value):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Completion(Value):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: tuple[Choice, ...]
    usage: Usage

    @classmethod
    def of(cls, name: str, created: int, model: str, replies: Sequence[Reply]) -> "Completion":
        chosen = [reply.chosen for reply in replies]
        read, written = replies[0].input_tokens, sum(each.tokens for each in chosen)
        return cls(
            id=name,
            created=created,
            model=model,
            choices=tuple(
                Choice(index=index, message=Said(content=each.text), finish_reason=each.finish)
                for index, each in enumerate(chosen)
            ),
            usage=Usage(prompt_tokens=read, completion_tokens=written, total_tokens=read + written),
        )

    def chunks(self, with_usage: bool) -> Iterator[dict[str, Any]]:
        """The finished replies, a word at a time: none is known before all have been ranked."""
        head = self.model_dump(include={"id", "created", "model"}) | {
            "object": "chat.completion.chunk"
        }
        for choice in self.choices:
            words = re.findall(r"\s*\S+", choice.message.content)
            deltas = [{"role": "assistant", "content": ""}, *({"content": word} for word in words)]
            for delta, reason in [*((each, None) for each in deltas), ({}, choice.finish_reason)]:
                yield head | {
                    "choices": [{"index": choice.index, "delta": delta, "finish_reason": reason}]
                }
        if with_usage:
            yield head | {"choices": [], "usage": self.usage.model_dump()}


class Model(Value):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str


class Models(Value):
    object: Literal["list"] = "list"
    data: tuple[Model, ...]
