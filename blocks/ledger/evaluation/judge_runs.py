"""Judge runs, and their replies and verdicts, which later runs reuse."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import select

from blocks.ledger.runs import is_open
from blocks.ledger.sql.database import Database
from blocks.ledger.sql.schema.evaluation import conversations, judgings, replies, rulings
from domain.chat.conversation import Conversation
from domain.errors import NotFound
from domain.evaluation.exchange import StoredReply
from domain.evaluation.judging import Judging, Ruling
from domain.submission.submission import Developer

_PAGE = 200


class JudgeRuns:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, judging: Judging, texts: Mapping[str, Conversation]) -> None:
        """Store the conversations by content hash, in batches, and then the judging."""
        keys = list(texts)
        for start in range(0, len(keys), _PAGE):
            page = {key: texts[key].model_dump() for key in keys[start : start + _PAGE]}
            known = select(conversations.c.key).where(conversations.c.key.in_(page))
            with self._database.write("conversations") as db:
                for key in page.keys() - set(db.scalars(known)):
                    db.execute(conversations.insert(), {"key": key, "content": page[key]})
        with self._database.write() as db:
            db.execute(judgings.insert().values(**judging.model_dump(), due=judging.timestamp))

    def get(self, judging_id: str) -> Judging:
        with self._database.read() as db:
            row = db.execute(select(judgings).filter_by(id=judging_id)).mappings().first()
        if row is None:
            raise NotFound(f"There is no judging {judging_id!r}.")
        return Judging.model_validate(row)

    def recent(self, developer: Developer, limit: int = 100, offset: int = 0) -> list[Judging]:
        """The developer's judge runs, or for an admin everyone's, newest first."""
        query = select(judgings).order_by(judgings.c.timestamp.desc()).limit(limit).offset(offset)
        if not developer.admin:
            query = query.filter_by(developer_uid=developer.uid)
        with self._database.read() as db:
            return [Judging.model_validate(row) for row in db.execute(query).mappings()]

    def update(self, judging_id: str, **changes: Any) -> None:
        with self._database.write() as db:
            db.execute(judgings.update().filter_by(id=judging_id).values(changes))

    def unfinished(self) -> list[str]:
        query = select(judgings.c.id).where(is_open(judgings)).order_by(judgings.c.timestamp)
        with self._database.read() as db:
            return list(db.scalars(query))

    def conversations(self, judging: Judging) -> dict[str, Conversation]:
        query = select(conversations).where(conversations.c.key.in_(judging.conversations))
        with self._database.read() as db:
            found = {row.key: Conversation.model_validate(row.content) for row in db.execute(query)}
        return {key: found[key] for key in judging.conversations}

    def save_replies(self, contestant: str, new: Mapping[str, StoredReply]) -> None:
        """Store replies by their conversations' keys, replacing any that are there."""
        keys = list(new)
        for start in range(0, len(keys), _PAGE):
            page = keys[start : start + _PAGE]
            rows = [_reply_row(contestant, key, new[key]) for key in page]
            old = replies.delete().filter_by(contestant=contestant)
            with self._database.write(f"replies of {contestant}") as db:
                db.execute(old.where(replies.c.conversation.in_(page)))
                db.execute(replies.insert(), rows)

    def replies(self, contestant: str) -> dict[str, StoredReply]:
        with self._database.read() as db:
            rows = db.execute(select(replies).filter_by(contestant=contestant))
            return {row.conversation: StoredReply(text=row.text, **row.details) for row in rows}

    def save_ruling(self, judge: str, ruling: Ruling) -> None:
        case = ruling.model_dump(include={"conversation", "a", "b"})
        with self._database.write(f"rulings by {judge}") as db:
            db.execute(rulings.delete().filter_by(judge=judge, **case))
            db.execute(rulings.insert(), {"judge": judge, **ruling.model_dump()})

    def rulings(self, judge: str, all_turns: bool = False) -> list[Ruling]:
        """By default only those on first turns, where both replies answer the same history."""
        query = select(rulings).filter_by(judge=judge)
        if not all_turns:
            query = query.filter_by(turn=1)
        with self._database.read() as db:
            return [Ruling.model_validate(row) for row in db.execute(query).mappings()]

    def judges(self) -> list[str]:
        with self._database.read() as db:
            return sorted(db.scalars(select(rulings.c.judge).distinct()))


def _reply_row(contestant: str, conversation: str, reply: StoredReply) -> dict[str, object]:
    details = reply.model_dump(mode="json", exclude={"text"}, exclude_defaults=True)
    return {
        "contestant": contestant,
        "conversation": conversation,
        "text": reply.text,
        "details": details,
    }
