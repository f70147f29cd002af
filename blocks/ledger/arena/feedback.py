"""Thumbs up or down on chats."""

from collections.abc import Collection

from sqlalchemy import Connection, func, select

from blocks.ledger.sql.database import Database, now
from blocks.ledger.sql.schema.arena import feedback
from domain.arena.feedback import Feedback, FeedbackRequest, Thumbs
from domain.evaluation.judging import conversation_key


class Feedbacks:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, submission_id: str, voter: str, request: FeedbackRequest) -> Thumbs:
        """Store feedback, replacing the voter's earlier one on this chat. Returns the totals."""
        chat = request.conversation
        identity = {"submission_id": submission_id, "voter": voter, "chat": conversation_key(chat)}
        rating = request.model_dump(include={"thumbs_up", "text"})
        with self._database.write(f"feedback by {voter}") as db:
            db.execute(feedback.delete().filter_by(**identity))
            db.execute(
                feedback.insert().values(
                    timestamp=now(), conversation=chat.model_dump(), **identity, **rating
                )
            )
            return totals(db, [submission_id])[submission_id]

    def page(self, submission_id: str, limit: int, offset: int) -> tuple[Thumbs, list[Feedback]]:
        """Newest first."""
        query = (
            select(feedback).filter_by(submission_id=submission_id).order_by(feedback.c.id.desc())
        )
        with self._database.read() as db:
            rows = db.execute(query.limit(limit).offset(offset)).mappings()
            found = [Feedback.model_validate(row) for row in rows]
            return totals(db, [submission_id]).get(submission_id, Thumbs()), found


def totals(db: Connection, submission_ids: Collection[str]) -> dict[str, Thumbs]:
    name = feedback.c.submission_id
    up = feedback.c.thumbs_up
    query = select(name, func.count().filter(up), func.count().filter(~up))
    rows = db.execute(query.where(name.in_(submission_ids)).group_by(name))
    return {submission_id: Thumbs(ups, downs) for submission_id, ups, downs in rows}
