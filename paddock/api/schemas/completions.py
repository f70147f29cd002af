"""Requests and responses in the format of OpenAI's chat completions API."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from domain.chat.conversation import MAX_MESSAGES, Conversation, Message, Reply
from domain.chat.params import StoppingWord, StoppingWords
from domain.values import Name, Text, Value


def _text_of(content: Any) -> Any:
    if content is None:
        return ""
    if not isinstance(content, list):
        return content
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
    """Omitted fields use the submission's values. Unknown fields are ignored."""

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
    response_format: dict[str, Any] | None = Field(
        default=None, description="Only the type `text` is supported."
    )

    @field_validator("tools", "response_format")
    @classmethod
    def _unsupported(cls, value: Any) -> Any:
        """Ignoring these fields would produce a response that the caller cannot use."""
        if value and value != {"type": "text"}:
            raise ValueError("is not supported")
        return value

    @property
    def conversation(self) -> Conversation:
        """System messages become the persona. A `name` names the user or the character."""
        names = {turn.role: turn.name for turn in self.messages if turn.name}
        system = [turn.content for turn in self.messages if turn.role in ("system", "developer")]
        chat = Conversation(
            memory="\n".join(system),
            bot_name=names.get("assistant", "Bot"),
            user_name=names.get("user", "You"),
        )
        senders = {"user": "user", "assistant": chat.bot_name}
        history = tuple(
            Message(sender=senders[turn.role], message=turn.content)
            for turn in self.messages
            if turn.role in senders
        )
        return chat.model_copy(update={"chat_history": history})

    @property
    def overrides(self) -> dict[str, Any]:
        """The generation parameters that this request sets."""
        overrides = {
            "temperature": self.temperature,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "top_p": None if self.top_p is None else max(self.top_p, 1e-6),
            "max_output_tokens": self.max_completion_tokens or self.max_tokens,
            "stopping_words": [self.stop] if isinstance(self.stop, str) else self.stop,
        }
        return {name: value for name, value in overrides.items() if value is not None}


class AssistantMessage(Value):
    """The assistant's message."""

    role: Literal["assistant"] = "assistant"
    content: str


class Choice(Value):
    index: int
    message: AssistantMessage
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
    def of(cls, id: str, created: int, model: str, replies: Sequence[Reply]) -> "Completion":
        chosen = [reply.chosen for reply in replies]
        choices = tuple(
            Choice(
                index=index, message=AssistantMessage(content=each.text), finish_reason=each.finish
            )
            for index, each in enumerate(chosen)
        )
        prompt_tokens = replies[0].input_tokens
        completion_tokens = sum(each.tokens for each in chosen)
        usage = Usage(
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            total_tokens=prompt_tokens + completion_tokens,
        )
        return cls(id=id, created=created, model=model, choices=choices, usage=usage)

    def chunks(self, with_usage: bool) -> Iterator[dict[str, Any]]:
        """Split the finished replies into stream chunks, one per word.

        Tokens cannot be streamed live: the reply is only known once all candidates are ranked.
        """
        common = {
            "id": self.id,
            "created": self.created,
            "model": self.model,
            "object": "chat.completion.chunk",
        }

        def chunk(index: int, delta: dict[str, str], finish: str | None = None) -> dict[str, Any]:
            return common | {"choices": [{"index": index, "delta": delta, "finish_reason": finish}]}

        for choice in self.choices:
            yield chunk(choice.index, {"role": "assistant", "content": ""})
            for word in re.findall(r"\s*\S+", choice.message.content):
                yield chunk(choice.index, {"content": word})
            yield chunk(choice.index, {}, choice.finish_reason)
        if with_usage:
            yield common | {"choices": [], "usage": self.usage.model_dump()}


class Model(Value):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str


class Models(Value):
    object: Literal["list"] = "list"
    data: tuple[Model, ...]
