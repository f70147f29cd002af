"""The responses of OpenAI's chat completions, text completions and model list."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import Field

from domain.chat.conversation import Candidate, Reply
from domain.chat.truncation import Truncation
from domain.values import Value

Finish = Literal["stop", "length"]


class Usage(Value):
    prompt_tokens: int = 0
    completion_tokens: int = Field(default=0, description="Of each choice, and of any thinking.")
    total_tokens: int = 0


class Completion(Value):
    """It starts without choices, so that a stream's chunks can share its id."""

    id: str
    created: int = Field(default_factory=lambda: int(time.time()))
    model: str
    usage: Usage = Usage()
    truncated: Truncation = Field(default=Truncation(), description="Left out of the prompt.")
    warnings: tuple[str, ...] = Field(default=(), description="What did not reach the model.")

    def finished(self, replies: Sequence[Reply]) -> Self:
        prompt_tokens = replies[0].input_tokens
        completion_tokens = sum(reply.thinking_tokens + reply.chosen.tokens for reply in replies)
        usage = Usage(
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            total_tokens=prompt_tokens + completion_tokens,
        )
        # A blend's members can have different budgets, so each choice may lose another part.
        losses = [reply.truncated for reply in replies if reply.truncated]
        choices = (self._choice(index, reply.chosen) for index, reply in enumerate(replies))
        changes = {
            "choices": tuple(choices),
            "usage": usage,
            "truncated": losses[0] if losses else Truncation(),
            "warnings": (*self.warnings, *dict.fromkeys(loss.warning for loss in losses)),
        }
        return self.model_copy(update=changes)

    @abstractmethod
    def chunk(
        self, index: int, text: str, *, first: bool = False, finish: Finish | None = None
    ) -> dict[str, Any]:
        """The stream event for a piece of one choice."""

    def usage_chunk(self) -> dict[str, Any]:
        return self.chunk(0, "") | {"choices": [], "usage": self.usage.model_dump()}

    @abstractmethod
    def _choice(self, index: int, candidate: Candidate) -> Value: ...

    def _chunk(self, kind: str, choice: dict[str, Any]) -> dict[str, Any]:
        identity = {"id": self.id, "created": self.created, "model": self.model}
        return identity | {"object": kind, "choices": [choice]}


class AssistantMessage(Value):
    """The assistant's message."""

    role: Literal["assistant"] = "assistant"
    content: str


class ChatChoice(Value):
    index: int
    message: AssistantMessage
    finish_reason: Finish


class ChatCompletion(Completion):
    id: str = Field(default_factory=lambda: f"chatcmpl-{secrets.token_hex(12)}")
    object: Literal["chat.completion"] = "chat.completion"
    choices: tuple[ChatChoice, ...] = ()

    def chunk(
        self, index: int, text: str, *, first: bool = False, finish: Finish | None = None
    ) -> dict[str, Any]:
        delta = {"content": text} if text else {}
        if first:
            delta = {"role": "assistant", "content": text}
        choice = {"index": index, "delta": delta, "finish_reason": finish}
        return self._chunk("chat.completion.chunk", choice)

    def _choice(self, index: int, candidate: Candidate) -> ChatChoice:
        message = AssistantMessage(content=candidate.text)
        return ChatChoice(index=index, message=message, finish_reason=candidate.finish)


class TextChoice(Value):
    index: int
    text: str
    finish_reason: Finish
    logprobs: None = None


class TextCompletion(Completion):
    id: str = Field(default_factory=lambda: f"cmpl-{secrets.token_hex(12)}")
    object: Literal["text_completion"] = "text_completion"
    choices: tuple[TextChoice, ...] = ()

    def chunk(
        self, index: int, text: str, *, first: bool = False, finish: Finish | None = None
    ) -> dict[str, Any]:
        choice = {"index": index, "text": text, "finish_reason": finish, "logprobs": None}
        return self._chunk(self.object, choice)

    def _choice(self, index: int, candidate: Candidate) -> TextChoice:
        return TextChoice(index=index, text=candidate.text, finish_reason=candidate.finish)


class Model(Value):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str


class Models(Value):
    object: Literal["list"] = "list"
    data: tuple[Model, ...]
