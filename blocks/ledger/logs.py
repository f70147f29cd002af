"""Each submission's log."""

from collections.abc import Collection

from sqlalchemy import Connection, func, select

from blocks.ledger.sql.database import Database, now
from blocks.ledger.sql.schema.submissions import log_lines
from domain.submission.submission import LogLine


class Logs:
    def __init__(self, database: Database) -> None:
        self._database = database

    def write(self, submission_ids: Collection[str], level: str, entry: str) -> None:
        with self._database.write(*map(log_lock, submission_ids)) as db:
            write(db, submission_ids, level, entry)

    def lines(self, submission_id: str, after: int = 0) -> list[LogLine]:
        """The log, skipping its first `after` lines."""
        query = select(log_lines).filter_by(submission_id=submission_id).order_by(log_lines.c.id)
        with self._database.read() as db:
            rows = enumerate(db.execute(query.offset(after)).mappings(), start=after + 1)
            return [LogLine.model_validate({**row, "number": number}) for number, row in rows]

    def last_lines(self, submission_id: str, limit: int) -> list[LogLine]:
        count = select(func.count()).where(log_lines.c.submission_id == submission_id)
        with self._database.read() as db:
            total = db.execute(count).scalar_one()
        return self.lines(submission_id, after=max(0, total - limit))


def log_lock(submission_id: str) -> str:
    """Readers count lines, so one log's lines must be committed in the order of their ids."""
    return f"log of {submission_id}"


def write(db: Connection, submission_ids: Collection[str], level: str, entry: str) -> None:
    line = {"timestamp": now(), "level": level, "entry": entry.replace("\0", "")}
    for submission_id in submission_ids:
        db.execute(log_lines.insert().values(submission_id=submission_id, **line))
