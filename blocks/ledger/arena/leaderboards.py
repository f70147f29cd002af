"""Each leaderboard's current standings and their history."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, case, exists, func, select

from blocks.ledger.evaluation.safety_scores import current_method
from blocks.ledger.sql.database import Database, now
from blocks.ledger.sql.schema.arena import boards, past_standings, standings
from blocks.ledger.sql.schema.submissions import aliases, listings
from domain.arena.standing import PastStanding, Standing
from domain.submission.leaderboard import HUMAN_BOARD, Filters, Sort
from domain.values import Value

_BEST_FIRST = (standings.c.group.nulls_last(), standings.c.rating.desc())
_SORT_COLUMNS: dict[Sort, ColumnElement[Any]] = {
    "rating": standings.c.rating,
    "battles": standings.c.battles,
    "won": standings.c.wins / standings.c.battles,
    "throughput": listings.c.throughput,
    "friendly": listings.c.friendly,
    "size": listings.c.parameters,
    "date": listings.c.timestamp,
}


class Board(Value):
    timestamp: datetime | None = None
    votes: int = 0
    groups: int = 0


class Leaderboards:
    def __init__(self, database: Database) -> None:
        self._database = database

    def publish(self, board: str, new: Sequence[Standing], votes: int) -> bool:
        """Replace the standings, and return whether they changed.

        Only models with new battles get a history row, or history would grow with every run.
        """
        timestamp = now()
        groups = max((each.group for each in new), default=0)
        with self._database.write(f"board {board}") as db:
            db.execute(boards.delete().filter_by(board=board))
            state = {"timestamp": timestamp, "votes": votes, "groups": groups}
            db.execute(boards.insert().values(board=board, **state))
            rows = db.execute(select(standings).filter_by(board=board)).mappings()
            old = {row["name"]: Standing.model_validate(row) for row in rows}
            if old == {each.name: each for each in new}:
                return False
            db.execute(standings.delete().filter_by(board=board))
            fields = [{"board": board, **each.model_dump()} for each in new]
            battled = [
                row | {"timestamp": timestamp}
                for each, row in zip(new, fields, strict=True)
                if each.name not in old or old[each.name].battles != each.battles
            ]
            if fields:
                db.execute(standings.insert(), fields)
            if battled:
                db.execute(past_standings.insert(), battled)
        return True

    def state(self, board: str = HUMAN_BOARD) -> Board:
        with self._database.read() as db:
            row = db.execute(select(boards).filter_by(board=board)).mappings().first()
        return Board.model_validate(row or {})

    def standings(
        self, names: Collection[str] | None, board: str = HUMAN_BOARD
    ) -> dict[str, Standing]:
        query = select(standings).filter_by(board=board)
        if names is not None:
            query = query.where(standings.c.name.in_(names))
        with self._database.read() as db:
            rows = db.execute(query.order_by(*_BEST_FIRST)).mappings()
            return {row["name"]: Standing.model_validate(row) for row in rows}

    def outside(self, limit: int | None = None) -> list[Standing]:
        """The standings of models that are not submissions, such as those in imported votes."""
        submitted = exists().where(listings.c.id == standings.c.name)
        query = (
            select(standings)
            .filter_by(board=HUMAN_BOARD)
            .where(~submitted)
            .order_by(*_BEST_FIRST)
            .limit(limit)
        )
        with self._database.read() as db:
            return [Standing.model_validate(row) for row in db.execute(query).mappings()]

    def history(self, name: str, at_most: int | None = None) -> list[PastStanding]:
        """Oldest first. With `at_most`, an evenly spaced sample that ends with the latest."""
        query = select(past_standings).filter_by(board=HUMAN_BOARD, name=name)
        with self._database.read() as db:
            rows = db.execute(query.order_by(past_standings.c.id)).mappings().all()
        step = len(rows) // at_most + 1 if at_most else 1
        return [PastStanding.model_validate(row) for row in rows[(len(rows) - 1) % step :: step]]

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
