"""What a user does to a chat, in the arena and in the playground alike."""

import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Self

from fastapi import APIRouter, Response

from domain.arena.battle import Battle
from domain.arena.console_chat import Chat, ChatId
from domain.chat.conversation import Conversation
from domain.errors import Conflict, InvalidInput, NotFound
from domain.values import Input
from paddock.console.characters import Character, InvalidField, uploaded_chat
from paddock.console.chats.answering import answer_after
from paddock.console.chats.rendering import refuse
from paddock.console.pages import redirect
from paddock.console.sign_in import local_path
from paddock.console.visitor import AllowedVisitor, FormFields, Visitor

router = APIRouter(prefix="/chats/{chat_id}")


class Position(Input):
    """The chat and the turn that a form's page showed."""

    chat: ChatId | None = None
    turn: int | None = None

    @classmethod
    def of(cls, form: Mapping[str, str]) -> Self:
        return cls.parse({name: form.get(name) or None for name in cls.model_fields})

    def turn_in(self, chat: Chat) -> int:
        return chat.turn if self.turn is None else self.turn


@router.post("/retry")
def retry(chat_id: str, visitor: AllowedVisitor) -> Response:
    chat = visitor.context.ledger.chats.change(
        own_chat(visitor, chat_id).id, lambda chat: chat.asked_again() if chat.has_failed else chat
    )
    return answer_after(redirect(url_of(chat)), visitor, chat)


@router.post("/edit")
def take_back(chat_id: str, visitor: AllowedVisitor, form: FormFields) -> Response:
    position = Position.of(form)

    def if_unanswered(chat: Chat) -> Chat:
        return chat.taken_back() if chat.waiting and position.turn_in(chat) == chat.turn else chat

    chat = visitor.context.ledger.chats.change(own_chat(visitor, chat_id).id, if_unanswered)
    return redirect(url_of(chat))


@router.post("/delete")
def delete(chat_id: str, visitor: AllowedVisitor) -> Response:
    chats = visitor.context.ledger.chats
    chat = chats.get(chat_id, visitor.voter.uid)
    chats.delete(chat.id, visitor.voter.uid)
    return redirect(home_of(chat.submission_id))


def home_of(submission_id: str | None) -> str:
    return f"/s/{submission_id}/play" if submission_id else "/arena"


def url_of(chat: Chat) -> str:
    return f"{home_of(chat.submission_id)}/chats/{chat.id}"


def new_chat(conversation: Conversation, submission_id: str | None, **fields: object) -> Chat:
    """It has its id before it is stored, so that a double click cannot start two."""
    identity = {"id": secrets.token_hex(16), "submission_id": submission_id}
    return Chat.model_validate(identity | {"conversation": conversation} | fields)


def own_chat(visitor: Visitor, chat_id: str) -> Chat:
    chat = visitor.context.ledger.chats.get(chat_id, visitor.voter.uid)
    if chat.submission_id:  # It may have been started with an admin's key.
        submission = visitor.context.ledger.submissions.get(chat.submission_id)
        visitor.require_developer().require_access(submission)
    return chat


def posted_chat(visitor: Visitor, form: Mapping[str, str], submission_id: str | None) -> Chat:
    """The chat that a form names. Until it is stored, its page posts the whole conversation."""
    chat_id = Position.of(form).chat
    if chat_id and "conversation" not in form:
        return own_chat(visitor, chat_id)
    conversation = Conversation.parse_json(form.get("conversation", ""))
    chat = new_chat(conversation, submission_id, id=chat_id or secrets.token_hex(16))
    visitor.context.ledger.chats.start(chat, visitor.voter.uid)
    return own_chat(visitor, chat.id)


def battle_of(visitor: Visitor, chat: Chat) -> Battle | None:
    """None if the chat has no battle, or if that has expired without a vote."""
    with suppress(NotFound):
        if chat.battle:
            return visitor.context.ledger.arena.battle(chat.battle.id, chat.battle.opener)
    return None


def send(visitor: Visitor, chat: Chat, form: Mapping[str, str]) -> Response:
    """Store the message, and only then ask for a reply."""
    message = form.get("message", "").strip()
    turn = Position.of(form).turn_in(chat)
    battle = battle_of(visitor, chat)
    try:
        chat = visitor.context.ledger.chats.change(
            chat.id, lambda stored: stored.with_message(message, turn, battle)
        )
    except (InvalidInput, Conflict) as error:
        return refuse(visitor, url_of(chat), "message", error, {"message": message})
    return answer_after(redirect(url_of(chat)), visitor, chat)


def start_with_character(
    visitor: Visitor, form: Mapping[str, str], submission_id: str | None
) -> Response:
    values = {name: form.get(name, "") for name in Character.model_fields}
    try:
        opening = Character.from_form(values).opening
    except InvalidField as error:
        return refuse(visitor, _origin(form, submission_id), error.field, error, values)
    return _start(visitor, new_chat(opening, submission_id))


def start_with_file(
    visitor: Visitor, form: Mapping[str, str], submission_id: str | None
) -> Response:
    try:
        opening, draft, warnings = uploaded_chat(visitor)
    except InvalidInput as error:
        return refuse(visitor, _origin(form, submission_id), "file", error)
    return _start(visitor, new_chat(opening, submission_id, draft=draft, warnings=warnings))


def _start(visitor: Visitor, chat: Chat) -> Response:
    return redirect(url_of(visitor.context.ledger.chats.start(chat, visitor.voter.uid)))


def _origin(form: Mapping[str, str], submission_id: str | None) -> str:
    """The page that a character's form was on. In the playground, that is a chat's."""
    return local_path(form.get("origin", ""), otherwise=home_of(submission_id))
