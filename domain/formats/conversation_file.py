"""The one reader of conversation files: character cards, chat logs and data sets."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from domain.chat.conversation import Conversation
from domain.errors import InvalidInput
from domain.formats.card import is_card, read_card
from domain.formats.conversation_row import is_conversation_header, read_conversation
from domain.formats.embedded_card import embedded_card
from domain.formats.fields import Fields
from domain.formats.file_warnings import FileWarnings
from domain.formats.messages import MESSAGES_KEYS, is_message, kept_count
from domain.formats.pair_row import QUESTION_KEYS
from domain.formats.sillytavern_log import ChatLog, group_logs
from domain.formats.spec_file import read_document
from domain.formats.tables import as_row, read_records
from domain.values import counted, suggest

# A card ends with the character's greeting, so we add a user message to reply to.
OPENERS = (
    "Hello! Tell me about yourself.",
    "What is going on here?",
    "What should we do next?",
    "I have had a hard day.",
    "Can I trust you?",
)
_KNOWN_KEYS = ("chat_history", *MESSAGES_KEYS, "instruction", "first_mes")
_EXPECTED = (
    "A table needs a column such as messages, instruction or prompt. "
    "The name of a YAML file must end in .yaml, and that of a table with one column in .csv."
)


class ConversationFile(NamedTuple):
    conversations: list[Conversation]  # distinct, and each ready for the character's reply
    warnings: list[str]


class Entry(NamedTuple):
    conversation: Conversation
    record: Fields  # where it came from
    is_opening: bool = False  # from a card: the user has not spoken yet


def read_conversations(
    content: bytes, name: str, max_bytes: int | None = None, with_reply: bool = False
) -> ConversationFile:
    """Unusable rows are skipped with a warning. A file with no usable row is an error."""
    warnings = FileWarnings(name)
    read = file_entries(content, name, warnings, with_reply)
    found = distinct(one_reply_each(read, warnings) if with_reply else read, warnings, max_bytes)
    return ConversationFile(list(found), warnings.lines())


def file_entries(
    content: bytes, name: str, warnings: FileWarnings, with_reply: bool = False
) -> Iterator[Entry]:
    """With `with_reply`, each conversation ends with the character's last message."""
    if (card := embedded_card(content, name, warnings)) is not None:
        return entries([("", {"spec": "chara_card"} | card)], warnings)
    if name.lower().endswith((".yaml", ".yml")):
        return entries(_yaml_records(read_document(content, name)), warnings, with_reply)
    is_header = is_conversation_header if name.lower().endswith((".csv", ".tsv")) else _is_table
    records = read_records(content, name, is_header, warnings, _is_only_a_message, _EXPECTED)
    return entries(records, warnings, with_reply)


def entries(
    records: Iterable[tuple[str, Any]], warnings: FileWarnings, with_reply: bool = False
) -> Iterator[Entry]:
    """Read records, each of which comes with its place."""
    for place, record in group_logs(records):
        with warnings.skipping(place):
            found = _read_record(record, place, warnings, with_reply)
            yield from map(_ending_in_reply, found) if with_reply else found


def distinct(
    found: Iterable[Entry], warnings: FileWarnings, max_bytes: int | None = None
) -> dict[Conversation, Fields]:
    """Map each conversation to its first record. `max_bytes` limits their total size as JSON."""
    records: dict[Conversation, Fields] = {}
    count = size = 0
    for chat, record, is_opening in found:
        asked = [chat.followed_by("user", text) for text in OPENERS] if is_opening else [chat]
        for conversation in asked:
            records.setdefault(conversation, record)
        count += len(asked)
        if max_bytes is not None:
            size += len(asked) * len(chat.model_dump_json(exclude_defaults=True))
            if size > max_bytes:
                raise InvalidInput(
                    f"The conversations come to more than {max_bytes / 1e6:g} MB.", "Send fewer."
                )
    if not records:
        raise warnings.refusal("conversations")
    if count > len(records):
        warnings.note("", f"dropped {counted(count - len(records), 'duplicate conversation')}.")
    return records


def one_reply_each(found: Iterable[Entry], warnings: FileWarnings) -> Iterator[Entry]:
    """Of conversations that differ only in their last message, keep the first."""
    seen = set()
    dropped = 0
    for entry in found:
        chat = entry.conversation
        before = chat.model_copy(update={"chat_history": chat.chat_history[:-1]})
        if before in seen:
            dropped += 1
        else:
            seen.add(before)
            yield entry
    if dropped:
        warnings.note("", f"dropped {counted(dropped, 'later answer')} to the same conversation.")


def _ending_in_reply(entry: Entry) -> Entry:
    chat = entry.conversation
    if entry.is_opening:
        raise InvalidInput("a character card has no replies.", "Use a chat log.")
    if chat.continue_final_message:
        raise InvalidInput("the last message is to be continued, so it is not a whole reply.")
    count = kept_count([chat.role_of(message) for message in chat.chat_history], with_reply=True)
    history = chat.chat_history[:count]
    return entry._replace(conversation=chat.model_copy(update={"chat_history": history}))


def _yaml_records(document: Any) -> list[tuple[str, Any]]:
    if isinstance(document, list) and not any(map(_is_only_a_message, document)):
        return [(f"item {n}", record) for n, record in enumerate(document, start=1)]
    return [("", document)] if document else []


def _is_only_a_message(value: Any) -> bool:
    """A data set's row may have a `role` and a `text` too."""
    return is_message(value) and not _has_chat(Fields(value))


def _has_chat(fields: Fields) -> bool:
    return fields.has("chat_history", *MESSAGES_KEYS, *QUESTION_KEYS)


def _is_table(columns: Iterable[str]) -> bool:
    """Unless a file is named as a table, one column is too little: it may be a README."""
    names = list(columns)
    return len(names) > 1 and is_conversation_header(names)


def _read_record(record: Any, place: str, warnings: FileWarnings, with_reply: bool) -> list[Entry]:
    note = partial(warnings.note, place)
    if isinstance(record, Conversation):
        return [Entry(record, Fields({}))]
    if isinstance(record, ChatLog):
        return [Entry(record.conversation(warnings, note, with_reply), record.header)]
    if isinstance(record, list):
        record = {"messages": record}
    fields = Fields(as_row(record))
    if key := _key_of_rows(record):
        raise InvalidInput(f"the rows are inside {key[:100]!r}.", "Save that list by itself.")
    has_card = is_card(fields)
    if has_card and (fields.has("spec") or not _has_chat(fields)):
        return [Entry(opening, fields, is_opening=True) for opening in read_card(fields, note)]
    if conversation := read_conversation(record, note, with_reply):
        if has_card:
            note("the character card's fields beside the conversation are not used.")
        return [Entry(conversation, fields)]
    raise _not_a_conversation(record)


def _key_of_rows(record: dict[str, Any]) -> str | None:
    """Some files wrap their list of rows in an object."""
    for key in ("data", "conversations"):
        rows = record.get(key)
        first = rows[0] if isinstance(rows, list) and rows else None
        if isinstance(first, dict) and _has_chat(Fields(first)) and not is_message(first):
            return key
    return None


def _not_a_conversation(record: dict[str, Any]) -> InvalidInput:
    fields = Fields(record)
    if is_message(record):
        return InvalidInput("a single message.", 'List a conversation\'s messages in "messages".')
    if (fields | fields.nested("data")).has("entries"):
        return InvalidInput("a lorebook without a character.", "Export the card that uses it.")
    for key in map(str, record):
        hint = suggest(key[:100], _KNOWN_KEYS)
        if key not in _KNOWN_KEYS and hint.startswith("did you mean"):
            return InvalidInput(f"not a conversation: unknown key {key[:100]!r} ({hint}).")
    return InvalidInput(
        f"not a conversation (its keys are: {', '.join(map(str, record))[:200]}).",
        'Write an object with "chat_history", "messages", "conversations" or "instruction", '
        "or a character card.",
    )
