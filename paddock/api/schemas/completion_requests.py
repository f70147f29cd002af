"""The requests of OpenAI's chat completions and text completions."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from domain.arena.keeps.turn import MODEL_NAME
from domain.chat import turns
from domain.chat.conversation import MAX_MESSAGES, Conversation
from domain.values import Name, Text, Value
from paddock.api.schemas.sampling import SamplingRequest
from services.serving.query import Query


def _text_of(content: Any) -> Any:
    if content is None:
        return ""
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        raise ValueError("only text is supported")
    return "\n".join(str(part.get("text") or "") for part in content)


def _one_prompt(prompt: Any) -> Any:
    if not isinstance(prompt, list):
        return prompt
    if len(prompt) != 1 or not isinstance(prompt[0], str):
        raise ValueError("should be one text: batches of prompts and token ids are not supported")
    return prompt[0]


class Turn(Value):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Text, BeforeValidator(_text_of)] = ""
    name: Name | None = None
    prefix: bool | None = Field(default=None, description="Continue this message, the last.")
    partial: bool | None = Field(default=None, description="The same as `prefix`.")

    @property
    def turn(self) -> turns.Turn:
        role = "system" if self.role == "developer" else self.role
        return turns.Turn(role, self.content, self.name)

    @property
    def ignored_fields(self) -> list[str]:
        names = [name for name, value in (self.model_extra or {}).items() if value]
        is_example = self.name in ("example_user", "example_assistant")
        if self.name and self.turn.role == "system" and not is_example:
            names.append("name")
        return names


class ChatCompletionRequest(SamplingRequest):
    """Omitted fields use the submission's values. Unknown fields are reported in `warnings`."""

    messages: tuple[Turn, ...] = Field(min_length=1, max_length=MAX_MESSAGES)
    continue_final_message: bool | None = Field(
        default=None, description="Continue the assistant's last message instead of replying."
    )
    add_generation_prompt: bool | None = Field(
        default=None, description="False is the same as `continue_final_message`."
    )
    tools: list[Any] | None = Field(
        default=None, description="Reported in `warnings`: the model never sees them."
    )
    user: Any = Field(default=None, description="For the model `arena`: who is chatting.")
    safety_identifier: Any = Field(default=None, description="The same as `user`.")

    @model_validator(mode="after")
    def _check_continuation(self) -> Self:
        *earlier, last = self.messages
        if any(turn.prefix or turn.partial for turn in earlier):
            raise ValueError("messages: only the last message can have prefix or partial")
        if not (flag := self._continuation_flag):
            return self
        if self.add_generation_prompt:
            raise ValueError(f"{flag} contradicts add_generation_prompt: true, so drop one")
        if self.continue_final_message is False:
            raise ValueError(f"{flag} contradicts continue_final_message: false, so drop one")
        if last.role != "assistant":
            raise ValueError(
                f"{flag} continues the last message, so its role must be assistant, not {last.role}"
            )
        return self

    @property
    def _continuation_flag(self) -> str | None:
        """How the request asks to continue its last message, if it does."""
        flags = {
            "continue_final_message: true": self.continue_final_message,
            "prefix: true": self.messages[-1].prefix,
            "partial: true": self.messages[-1].partial,
            "add_generation_prompt: false": self.add_generation_prompt is False,
        }
        return next((flag for flag, is_set in flags.items() if is_set), None)

    @property
    def conversation(self) -> Conversation:
        conversation = turns.from_turns([message.turn for message in self.messages])
        continues = self._continuation_flag is not None
        return conversation.model_copy(update={"continue_final_message": continues})

    @property
    def user_id(self) -> str:
        user = self.user or self.safety_identifier or ""
        # Open WebUI sends an object to a connection that it takes for a pipeline.
        return str(user.get("id", "") if isinstance(user, dict) else user)

    def query(self) -> Query:
        return Query(self.conversation, overrides=self.overrides)

    def _ignored_fields(self) -> list[str]:
        names = super()._ignored_fields()
        # Not refused, because Open WebUI offers its built-in tools in every chat.
        if self.tools:
            names.append("tools")
        if self.model != MODEL_NAME:
            names += [
                name for name in ("user", "safety_identifier") if name in self.model_fields_set
            ]
        names += [f"messages.{name}" for turn in self.messages for name in turn.ignored_fields]
        return list(dict.fromkeys(names))


class TextCompletionRequest(SamplingRequest):
    """Omitted fields use the submission's values. Unknown fields are reported in `warnings`."""

    prompt: Annotated[Text, Field(min_length=1), BeforeValidator(_one_prompt)] = Field(
        description="Given to the model as it is. Control tokens in it are tokens."
    )

    def query(self) -> Query:
        return Query(raw_prompt=self.prompt, overrides=self.overrides)
