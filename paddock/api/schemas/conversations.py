"""Request bodies that also take a conversation in the shapes that files have."""

from typing import Annotated, Any

from pydantic import Field, PlainValidator, model_validator

from domain.arena import battle, feedback
from domain.chat import conversation
from domain.chat.conversation import Conversation
from domain.chat.turns import from_turns
from domain.errors import InvalidInput
from domain.evaluation import judging
from domain.formats.conversation_file import distinct, entries, one_reply_each
from domain.formats.fields import Fields
from domain.formats.file_warnings import FileWarnings
from domain.formats.messages import holds_messages, read_turns


class AcceptsMessages(Conversation):
    messages: tuple[dict[str, Any], ...] = Field(
        default=(), exclude=True, description="OpenAI's messages, instead of `chat_history`."
    )

    @model_validator(mode="before")
    @classmethod
    def _convert_messages(cls, data: Any) -> Any:
        if not isinstance(data, dict) or "messages" not in data:
            return data
        if "chat_history" in data:
            raise ValueError("send either messages or chat_history, not both")
        given = Fields(data)
        try:
            turns = read_turns(data["messages"], "messages")
            chat = from_turns(turns, given.text("bot_name"), given.text("user_name"))
            converted = dict(chat) | {
                "memory": "\n".join(filter(None, (given.text("memory"), chat.memory))),
                "prompt": "\n".join(filter(None, (given.text("prompt"), chat.prompt))),
            }
        except InvalidInput as error:
            raise ValueError(str(error).removesuffix(".")) from None
        others = {key: value for key, value in data.items() if key != "messages"}
        return others | {key: converted[key] for key in chat.model_fields_set}


class ChatRequest(conversation.ChatRequest, AcceptsMessages):
    """A conversation, for the next reply."""


class BattleRequest(battle.BattleRequest, AcceptsMessages):
    """Either a conversation, or `after` and `message` to continue an earlier battle."""


class FeedbackRequest(feedback.FeedbackRequest, AcceptsMessages):
    """Feedback on a chat whose last message is the submission's reply."""


def _validate_if_ours(record: Any) -> Conversation | dict[str, Any]:
    """Paddock's own format is checked strictly, and is used as it is. The rest is read later."""
    if not isinstance(record, dict) or "chat_history" in record:
        return Conversation.model_validate(record)
    has_our_keys = record.keys() <= Conversation.model_fields.keys()
    is_ours = has_our_keys and not holds_messages(record.get("prompt"))
    return Conversation.model_validate(record) if is_ours else record


Record = Annotated[
    Conversation | dict[str, Any],
    PlainValidator(_validate_if_ours, json_schema_input_type=Conversation | dict[str, Any]),
]


class JudgingRequest(judging.JudgingOptions):
    conversations: tuple[Record, ...] = Field(
        default=(),
        max_length=judging.MAX_CONVERSATIONS,
        description="Any records that a conversation file may hold. By default, built-in ones.",
    )

    def read(self, max_bytes: int) -> tuple[judging.JudgingRequest, list[str]]:
        """Convert the records to conversations, and return the warnings too."""
        warnings = FileWarnings("conversations")
        records = [(f"item {n}", each) for n, each in enumerate(self.conversations, start=1)]
        read = entries(records, warnings, with_reply=self.has_logged)
        if self.has_logged:
            read = one_reply_each(read, warnings)
        found = distinct(read, warnings, max_bytes) if records else {}
        request = judging.JudgingRequest.parse(dict(self) | {"conversations": list(found)})
        return request, warnings.lines()
