"""Judge runs, and their replies and verdicts, which later runs reuse."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import select

from blocks.ledger.runs import is_open
from blocks.ledger.sql.database import Database
from blocks.ledger.sql.schema import conversations, judgings, replies, rulings
from domain.chat.conversation import Conversation
from domain.errors import NotFound
from domain.evaluation.judging import Judging, Ruling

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

    def save_reply(self, submission_id: str, conversation: str, text: str) -> None:
        row = {"submission_id": submission_id, "conversation": conversation, "text": text}
        with self._database.write() as db:
            db.execute(replies.insert(), row)

    def replies(self, submission_id: str) -> dict[str, str]:
        with self._database.read() as db:
            rows = db.execute(select(replies).filter_by(submission_id=submission_id)).mappings()
            return {row["conversation"]: row["text"] for row in rows}

    def save_ruling(self, judge: str, ruling: Ruling) -> None:
        case = ruling.model_dump(include={"conversation", "a", "b"})
        with self._database.write(f"rulings by {judge}") as db:
            db.execute(rulings.delete().filter_by(judge=judge, **case))
            db.execute(rulings.insert(), {"judge": judge, **ruling.model_dump()})

    def rulings(self, judge: str) -> list[Ruling]:
        with self._database.read() as db:
            rows = db.execute(select(rulings).filter_by(judge=judge)).mappings()
            return [Ruling.model_validate(row) for row in rows]

    def judges(self) -> list[str]:
        with self._database.read() as db:
            return sorted(db.scalars(select(rulings.c.judge).distinct()))
