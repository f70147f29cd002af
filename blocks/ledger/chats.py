"""The console's conversations, and its refused forms. Each is readable only by its owner."""

import secrets
from collections.abc import Callable
from datetime import timedelta

from sqlalchemy import ColumnElement, Connection, select

from blocks.ledger.sql.database import Database, now
from blocks.ledger.sql.schema.chats import chats, refused_forms
from domain.arena.console_chat import CHAT_LIFETIME, Chat, ChatSummary, RefusedForm
from domain.errors import NotFound

REFUSAL_LIFETIME = timedelta(days=1)
_PREVIEW_LENGTH = 200


class Chats:
    def __init__(self, database: Database) -> None:
        self._database = database

    def start(self, chat: Chat, owner: str) -> Chat:
        """If the chat exists already, as after a double click, it is returned as it is."""
        with self._database.write(_lock(chat.id)) as db:
            if not db.scalar(select(chats.c.id).filter_by(id=chat.id)):
                identity = {"id": chat.id, "owner": owner, "submission_id": chat.submission_id}
                db.execute(chats.insert().values(identity | _columns(chat)))
            return _chat(db, chat.id, chats.c.owner == owner)

    def get(self, chat_id: str, owner: str) -> Chat:
        with self._database.read() as db:
            return _chat(db, chat_id, chats.c.owner == owner)

    def of(self, owner: str, submission_id: str | None) -> list[ChatSummary]:
        """The owner's chats in the arena, or with one submission. The latest comes first."""
        query = select(*(chats.c[name] for name in ChatSummary._fields))
        query = query.filter_by(owner=owner, submission_id=submission_id)
        with self._database.read() as db:
            return [ChatSummary(*row) for row in db.execute(query.order_by(chats.c.updated.desc()))]

    def change(self, chat_id: str, step: Callable[[Chat], Chat]) -> Chat:
        """Apply `step` to the chat as it is stored. The caller has checked who owns it."""
        with self._database.write(_lock(chat_id)) as db:
            before = _chat(db, chat_id)
            after = step(before)
            update = chats.update().filter_by(id=chat_id)
            if after != before:
                db.execute(update.values(_columns(after)))
            if after.turn != before.turn:
                db.execute(update.values(claimed_until=None))
        return after

    def claim(self, chat: Chat, seconds: float) -> bool:
        """Take on this turn's reply. Of several tabs and API processes, only one succeeds."""
        is_free = chats.c.claimed_until.is_(None) | (chats.c.claimed_until <= now())
        with self._database.read() as db:  # Most callers are polls, which should not write.
            if not db.scalar(select(chats.c.id).where(_at_turn(chat), is_free)):
                return False
        return self._claim(_at_turn(chat) & is_free, seconds)

    def renew(self, chat: Chat, seconds: float) -> bool:
        """Set when the claim ends. False if the chat has moved on, or has been deleted."""
        return self._claim(_at_turn(chat), seconds)

    def delete(self, chat_id: str, owner: str) -> None:
        with self._database.write(_lock(chat_id)) as db:
            db.execute(chats.delete().filter_by(id=chat_id, owner=owner))

    def hand_over(self, owner: str, new_owner: str) -> None:
        with self._database.write() as db:
            for table in (chats, refused_forms):
                db.execute(table.update().filter_by(owner=owner).values(owner=new_owner))

    def save_refusal(self, refusal: RefusedForm, owner: str) -> str:
        refusal_id = secrets.token_hex(8)
        row = {"id": refusal_id, "owner": owner, "timestamp": now()}
        with self._database.write() as db:
            db.execute(refused_forms.insert().values(**row, refusal=refusal.model_dump()))
        return refusal_id

    def refusal(self, refusal_id: str, owner: str) -> RefusedForm | None:
        query = select(refused_forms.c.refusal).filter_by(id=refusal_id, owner=owner)
        with self._database.read() as db:
            found = db.scalar(query)
        return RefusedForm.model_validate(found) if found else None

    def remove_expired(self) -> int:
        """Returns the number of chats removed."""
        stale_forms = refused_forms.c.timestamp < now() - REFUSAL_LIFETIME
        stale_chats = chats.c.updated < now() - CHAT_LIFETIME
        with self._database.write_in_background() as db:
            db.execute(refused_forms.delete().where(stale_forms))
            return db.execute(chats.delete().where(stale_chats)).rowcount

    def _claim(self, condition: ColumnElement[bool], seconds: float) -> bool:
        until = now() + timedelta(seconds=seconds)
        with self._database.write() as db:
            updated = db.execute(chats.update().where(condition).values(claimed_until=until))
            return updated.rowcount == 1


def _lock(chat_id: str) -> str:
    return f"chat {chat_id}"


def _at_turn(chat: Chat) -> ColumnElement[bool]:
    return (chats.c.id == chat.id) & (chats.c.turn == chat.turn)


def _columns(chat: Chat) -> dict[str, object]:
    history = chat.conversation.chat_history
    return {
        "updated": now(),
        "turn": chat.turn,
        "title": chat.conversation.bot_name,
        "preview": history[-1].message[:_PREVIEW_LENGTH] if history else "",
        "state": chat.model_dump(mode="json"),
    }


def _chat(db: Connection, chat_id: str, *conditions: ColumnElement[bool]) -> Chat:
    if state := db.scalar(select(chats.c.state).where(chats.c.id == chat_id, *conditions)):
        return Chat.model_validate(state)
    raise NotFound(
        "That chat has been deleted, or it is not yours.",
        "If you began it in another browser or while signed in, open it there or sign in.",
    )
