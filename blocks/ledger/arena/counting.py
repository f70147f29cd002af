"""Filters for the votes that count. Each is a constant if it excludes nothing, which is faster."""

from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, Table, and_, exists, func, select, true

from blocks.ledger.sql.schema.arena import (
    finished_imports,
    flags,
    source_decisions,
    unfinished_imports,
    votes,
)
from domain.arena.sources import COLUMNS, Kind

Filter = ColumnElement[bool]


def counted(db: Connection) -> Filter:
    unflagged = (_not_flagged_for_a_contestant(db, kind) for kind in COLUMNS)
    return and_(_from_current_imports(db), from_counted_sources(db, votes), *unflagged)


def screened(db: Connection) -> Filter:
    """The votes that screening looks at: those that no admin has taken out."""
    not_voided = (_outside(db, votes.c[COLUMNS[kind]], _voided(kind)) for kind in COLUMNS)
    return and_(_from_current_imports(db), *not_voided)


def stored(db: Connection) -> Filter:
    """The votes that count, or would if they were not flagged, voided or undone."""
    replaced = select(finished_imports.c.id).where(finished_imports.c.replaced_by.is_not(None))
    return _outside(db, votes.c.import_id, select(unfinished_imports.c.id), replaced)


def from_counted_sources(db: Connection, table: Table) -> Filter:
    """The rows of `table` whose voter, address and developer are not left out as a whole."""
    filters = (
        _outside(db, table.c[column], _voided(kind), _left_out(kind).filter_by(contestant=None))
        for kind, column in COLUMNS.items()
        if column in table.c
    )
    return and_(true(), *filters)


def count_votes(db: Connection, chosen: Filter) -> int:
    return db.execute(select(func.count()).select_from(votes).where(chosen)).scalar_one()


def is_decided(*decisions: str) -> Filter:
    """Whether an admin has made one of these decisions on a row of `flags`."""
    same = (source_decisions.c.kind == flags.c.kind) & (source_decisions.c.name == flags.c.name)
    return exists().where(same, source_decisions.c.decision.in_(decisions))


def _from_current_imports(db: Connection) -> Filter:
    undone = select(finished_imports.c.id).where(finished_imports.c.undone.is_not(None))
    return _outside(db, votes.c.import_id, select(unfinished_imports.c.id), undone)


def _not_flagged_for_a_contestant(db: Connection, kind: Kind) -> Filter:
    partly = _left_out(kind).where(flags.c.contestant.is_not(None))
    if _is_empty(db, partly):
        return true()
    its_own = flags.c.name == votes.c[COLUMNS[kind]]
    return ~partly.where(its_own, flags.c.contestant.in_([votes.c.a, votes.c.b])).exists()


def _voided(kind: Kind) -> Select[Any]:
    return select(source_decisions.c.name).filter_by(kind=kind, decision="voided")


def _left_out(kind: Kind) -> Select[Any]:
    return select(flags.c.name).filter_by(kind=kind, left_out=True).where(~is_decided("cleared"))


def _outside(db: Connection, column: ColumnElement[Any], *lists: Select[Any]) -> Filter:
    filled = (names for names in lists if not _is_empty(db, names))
    return and_(true(), *(column.is_(None) | column.not_in(names) for names in filled))


def _is_empty(db: Connection, names: Select[Any]) -> bool:
    return db.scalar(names.limit(1)) is None
