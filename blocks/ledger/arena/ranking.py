"""Searches, filters, sorts and pages the leaderboard."""

from collections.abc import Collection, Iterator
from typing import Any

from sqlalchemy import ColumnElement, case, exists, func, select

from blocks.ledger.evaluation.safety_scores import current_method
from blocks.ledger.sql.database import Database
from blocks.ledger.sql.schema.arena import standings
from blocks.ledger.sql.schema.submissions import aliases, listings
from domain.arena.standing import Standing
from domain.submission.leaderboard import HUMAN_BOARD, Filters, Sort

BEST_FIRST = (standings.c.group.nulls_last(), standings.c.rating.desc())
_SORT_COLUMNS: dict[Sort, ColumnElement[Any]] = {
    "rating": standings.c.rating,
    "battles": standings.c.battles,
    "won": standings.c.wins / standings.c.battles,
    "throughput": listings.c.throughput,
    "friendly": listings.c.friendly,
    "size": listings.c.parameters,
    "date": listings.c.timestamp,
}


class Ranking:
    def __init__(self, database: Database) -> None:
        self._database = database

    def outside(self, limit: int | None = None) -> list[Standing]:
        """The standings of models that are not submissions, such as those in imported votes."""
        submitted = exists().where(listings.c.id == standings.c.name)
        query = (
            select(standings)
            .filter_by(board=HUMAN_BOARD)
            .where(~submitted)
            .order_by(*BEST_FIRST)
            .limit(limit)
        )
        with self._database.read() as db:
            return [Standing.model_validate(row) for row in db.execute(query).mappings()]

    def ranking(self, filters: Filters) -> list[str]:
        """Submission ids in sort order. Those without a value come last, newest first."""
        rated = (standings.c.name == listings.c.id) & (standings.c.board == HUMAN_BOARD)
        query = select(listings.c.id).outerjoin(standings, rated).where(*_conditions(filters))
        column = _SORT_COLUMNS[filters.sort]
        if filters.sort == "friendly":  # Scores from different methods are not comparable.
            with self._database.read() as db:
                column = case((listings.c.method == current_method(db), column))
        order = [(column.asc() if filters.reverse else column.desc()).nulls_last()]
        if filters.sort == "rating":
            order.insert(0, standings.c.group.nulls_last())
        query = query.order_by(*order, listings.c.timestamp.desc(), listings.c.id)
        with self._database.read() as db:
            return list(db.scalars(query.limit(filters.limit).offset(filters.offset)))

    def count(self, filters: Filters) -> int:
        query = select(func.count()).select_from(listings).where(*_conditions(filters))
        with self._database.read() as db:
            return db.execute(query).scalar_one()

    def shared_ranks(
        self, ranks: Collection[int], board: str = HUMAN_BOARD
    ) -> set[tuple[int, int]]:
        """The (group, rank) pairs, among these ranks, that more than one model has."""
        place = (standings.c.group, standings.c.rank)
        query = select(*place).filter_by(board=board).where(standings.c.rank.in_(ranks))
        with self._database.read() as db:
            rows = db.execute(query.group_by(*place).having(func.count() > 1))
            return {(group, rank) for group, rank in rows}


def _conditions(filters: Filters) -> Iterator[ColumnElement[bool]]:
    if filters.start_date:
        yield listings.c.timestamp >= filters.start_date
    if filters.end_date:
        yield listings.c.timestamp <= filters.end_date
    if filters.developer_uid:
        yield listings.c.developer_uid == filters.developer_uid
    if filters.status:
        yield listings.c.status == filters.status
    if filters.search:
        words = filters.search.strip().lower()
        aliased = select(aliases.c.submission_id).filter_by(name=words)
        yield listings.c.words.contains(words, autoescape=True) | listings.c.id.in_(aliased)
    if filters.size:
        minimum, maximum = filters.parameters
        yield (listings.c.parameters >= minimum) & (listings.c.parameters < maximum)
