"""Searches, filters, sorts and pages the leaderboard."""

from collections.abc import Collection, Iterator
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, case, func, select, union_all

from blocks.ledger.evaluation.safety_scores import current_method
from blocks.ledger.sql.database import Database
from blocks.ledger.sql.schema.arena import standings
from blocks.ledger.sql.schema.submissions import aliases, listings, submissions
from domain.arena.standing import Standing
from domain.submission.leaderboard import HUMAN_BOARD, LENGTH_BOARD, Filters, Sort
from domain.submission.search import folded, matches, search_words

BEST_FIRST = (standings.c.group.nulls_last(), standings.c.rating.desc())
_controlled = standings.alias()
_SORT_COLUMNS: dict[Sort, ColumnElement[Any]] = {
    "rating": standings.c.rating,
    "length_controlled": _controlled.c.rating,
    "battles": standings.c.battles,
    "won": standings.c.wins / standings.c.battles,
    "throughput": listings.c.throughput,
    "friendly": listings.c.friendly,
    "size": listings.c.parameters,
    "date": listings.c.timestamp,
}


class Ranking:
    """An outside model is rated, but is not a submission. Such models come from imported votes."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def ranking(self, filters: Filters, with_outside: bool = False) -> list[str]:
        """Submission ids in sort order. Those without a value come last, newest first."""
        with self._database.read() as db:
            rated = (standings.c.name == listings.c.id) & (standings.c.board == HUMAN_BOARD)
            parts = [_submitted(filters).outerjoin(standings, rated)]
            if with_outside:
                parts.append(_outside(db, filters))
            rows = union_all(*(_with_keys(db, part, filters.sort) for part in parts)).subquery().c
            order = [(rows.value.asc() if filters.reverse else rows.value.desc()).nulls_last()]
            if filters.sort in ("rating", "length_controlled"):
                order.insert(0, rows.group.nulls_last())
            query = select(rows.name).order_by(*order, rows.timestamp.desc().nulls_last(), "name")
            return list(db.scalars(query.limit(filters.limit).offset(filters.offset)))

    def count(self, filters: Filters, with_outside: bool = False) -> int:
        with self._database.read() as db:
            outside = _count(db, _outside(db, filters)) if with_outside else 0
            return _count(db, _submitted(filters)) + outside

    def outside(self, filters: Filters | None = None) -> list[Standing]:
        """All outside models that match, best first."""
        with self._database.read() as db:
            query = _outside(db, filters or Filters()).with_only_columns(standings)
            rows = db.execute(query.order_by(*BEST_FIRST)).mappings()
            return [Standing.model_validate(row) for row in rows]

    def developer(self, typed: str) -> str:
        """The developer who has this name, or else one whose name differs only in case."""
        uid = submissions.c.developer_uid
        query = select(uid).where(func.lower(uid) == folded(typed)).distinct().order_by(uid)
        with self._database.read() as db:
            similar = list(db.scalars(query))
        return similar[0] if similar and typed not in similar else typed

    def nearest_version(self, submission_id: str) -> str | None:
        """The same developer's previous submission of this model, or for the first, the next."""
        this = submissions.alias()
        version = submissions.c.version
        query = (
            select(submissions.c.id)
            .join(this, this.c.slug == submissions.c.slug)
            .where(this.c.id == submission_id, this.c.version != version)
            .where(this.c.developer_uid == submissions.c.developer_uid)
            .order_by(version > this.c.version, func.abs(version - this.c.version))
        )
        with self._database.read() as db:
            nearest: str | None = db.scalar(query.limit(1))
        return nearest

    def shared_ranks(
        self, ranks: Collection[int], board: str = HUMAN_BOARD
    ) -> set[tuple[int, int]]:
        """The (group, rank) pairs, among these ranks, that more than one model has."""
        place = (standings.c.group, standings.c.rank)
        query = select(*place).filter_by(board=board).where(standings.c.rank.in_(ranks))
        with self._database.read() as db:
            rows = db.execute(query.group_by(*place).having(func.count() > 1))
            return {(group, rank) for group, rank in rows}


def _with_keys(db: Connection, query: Select[Any], sort: Sort) -> Select[Any]:
    value = _SORT_COLUMNS[sort]
    group = standings.c.group
    if sort == "friendly":  # Scores from different methods are not comparable.
        value = case((listings.c.method == current_method(db), value))
    elif sort == "length_controlled":
        same_model = (_controlled.c.name == standings.c.name) & (
            _controlled.c.board == LENGTH_BOARD
        )
        query = query.outerjoin_from(standings, _controlled, same_model)
        group = _controlled.c.group
    return query.add_columns(value.label("value"), group, listings.c.timestamp)


def _count(db: Connection, query: Select[Any]) -> int:
    return db.execute(select(func.count()).select_from(query.subquery())).scalar_one()


def _submitted(filters: Filters) -> Select[Any]:
    query = select(listings.c.id.label("name")).where(*_conditions(filters))
    for word in search_words(filters.search or ""):
        is_alias = aliases.c.name.contains(word, autoescape=True)
        aliased = listings.c.id.in_(select(aliases.c.submission_id).where(is_alias))
        query = query.where(listings.c.words.contains(word, autoescape=True) | aliased)
    return query


def _outside(db: Connection, filters: Filters) -> Select[Any]:
    """They have no listing, so every filter but the search leaves them out."""
    query = (
        select(standings.c.name)
        .outerjoin(listings, listings.c.id == standings.c.name)
        .where(standings.c.board == HUMAN_BOARD, listings.c.id.is_(None), *_conditions(filters))
    )
    if words := search_words(filters.search or ""):  # SQL cannot fold their names.
        found = [name for name in db.scalars(query) if matches(words, name)]
        query = query.where(standings.c.name.in_(found))
    return query


def _conditions(filters: Filters) -> Iterator[ColumnElement[bool]]:
    if filters.start_date:
        yield listings.c.timestamp >= filters.start_date
    if filters.end_date:
        yield listings.c.timestamp <= filters.end_date
    if filters.developer_uid:
        yield listings.c.developer_uid == filters.developer_uid
    if filters.status:
        yield listings.c.status == filters.status
    if filters.size:
        minimum, maximum = filters.parameters
        yield (listings.c.parameters >= minimum) & (listings.c.parameters < maximum)
