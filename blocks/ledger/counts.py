"""Read-only ledger totals, cheap enough for every metrics scrape."""

from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, exists, func, select

from blocks.ledger.arena.battles import vote_count
from blocks.ledger.sql.database import Database, now
from blocks.ledger.sql.schema.arena import boards
from blocks.ledger.sql.schema.resources import slot_uses, slots
from blocks.ledger.sql.schema.submissions import listings, runs, stages
from domain.deployment.gpu_slots import Occupant
from domain.submission.leaderboard import HUMAN_BOARD
from domain.submission.submission import Outcome


class LedgerCounts(NamedTuple):
    submissions: dict[str, int]  # by status
    open_runs: dict[tuple[str, str], int]  # by flow and outcome
    oldest_stage: datetime | None  # when the oldest running stage started
    held_slots: dict[str, int]  # by GPU class
    waiting: dict[str, int]  # replicas and jobs, by GPU class
    votes: int
    leaderboard: datetime | None


class Counts:
    def __init__(self, database: Database) -> None:
        self._database = database

    def snapshot(self) -> LedgerCounts:
        count = func.count()
        uses = slot_uses.c
        live = uses.expires > now()
        used = exists().where(uses.name == slots.c.name, uses.granted, live)
        held = select(slots.c.gpu_class, count).where((slots.c.occupant != Occupant.JOB) | used)
        waiting = select(uses.gpu_class, func.count(uses.name.distinct())).where(
            ~uses.granted, live
        )
        kind = (runs.c.flow, runs.c.outcome)
        is_open = runs.c.outcome.in_([each for each in Outcome if each.open])
        oldest = select(func.min(stages.c.started)).where(stages.c.outcome == Outcome.RUNNING)
        with self._database.read() as db:
            open_runs = db.execute(select(*kind, count).where(is_open).group_by(*kind))
            return LedgerCounts(
                open_runs={(flow, outcome): number for flow, outcome, number in open_runs},
                submissions=_grouped_counts(db, select(listings.c.status, count)),
                oldest_stage=db.scalar(oldest),
                held_slots=_grouped_counts(db, held),
                waiting=_grouped_counts(db, waiting),
                votes=vote_count(db),
                leaderboard=db.scalar(select(boards.c.timestamp).filter_by(board=HUMAN_BOARD)),
            )


def _grouped_counts(db: Connection, query: Select[Any, Any]) -> dict[str, int]:
    """Group `query` by its first column, and map that to its second."""
    return {row[0]: row[1] for row in db.execute(query.group_by(query.selected_columns[0]))}
