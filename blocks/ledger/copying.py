"""Copies one ledger into another, whole or not at all."""

import sqlite3
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from sqlalchemy import Connection, Table, func, inspect, literal, select

from blocks.ledger import claims
from blocks.ledger.sql import schema
from blocks.ledger.sql.database import SUBMISSIONS, Database
from domain.deployment.resources import Kind, State
from domain.errors import Conflict, StorageError
from domain.submission.lifecycle import Status
from domain.submission.plan import BlendPlan, Plan

_PAGE = 5000
_OF_PROCESSES = (schema.slots, schema.slot_uses, schema.tickets, schema.sessions)
_COPIED = [table for table in schema.metadata.sorted_tables if table not in _OF_PROCESSES]


def require_empty(db: Connection) -> None:
    """Works at any version, so that a ledger which is refused has not been migrated."""
    if any(
        inspect(db).has_table(t.name) and db.scalar(select(literal(1)).select_from(t).limit(1))
        for t in (schema.submissions, schema.votes, schema.trainings)
    ):
        raise Conflict(
            "The ledger holds submissions or votes already.", "Use a new home or an empty database."
        )


def copy(source: Database, target: Database, plans: Mapping[str, Plan | BlendPlan]) -> None:
    """The submissions named in `plans` get those plans, and the replicas that go with them."""
    with source.read() as old, target.write(SUBMISSIONS) as new:
        require_empty(new)
        for table in reversed(_COPIED):  # An empty ledger may have boards and the like.
            if table is not schema.keys:
                new.execute(table.delete())
        new.execute(schema.keys.delete().where(schema.keys.c.digest.in_(_digests(old))))
        for table in _COPIED:
            rows = old.execute(select(table).execution_options(yield_per=_PAGE))
            for page in rows.mappings().partitions():
                new.execute(table.insert(), list(map(dict, page)))
            _continue_ids(new, table)
        for submission_id, plan in plans.items():
            _replan(new, submission_id, plan)


def write_out(file: Path, target: Path) -> None:
    """A SQLite ledger as one file, which needs no write-ahead log beside it."""
    try:
        with closing(sqlite3.connect(file)) as db:
            db.execute("VACUUM INTO ?", [str(target)])
    except sqlite3.Error as error:
        raise StorageError(f"{target}: {error}.") from None


def _digests(db: Connection) -> list[str]:
    return list(db.scalars(select(schema.keys.c.digest)))


def _continue_ids(db: Connection, table: Table) -> None:
    if db.dialect.name == "postgresql" and (column := table.autoincrement_column) is not None:
        sequence = func.pg_get_serial_sequence(table.name, column.name)
        db.execute(select(func.setval(sequence, func.max(column))))


def _replan(db: Connection, submission_id: str, plan: Plan | BlendPlan) -> None:
    row = (
        schema.submissions.update()
        .filter_by(id=submission_id)
        .returning(schema.submissions.c.status)
    )
    status = db.scalar(row.values(plan=plan.model_dump(mode="json")))
    claims.release(db, submission_id, [Kind.REPLICA])
    gone = schema.resources.delete().filter_by(state=State.DELETING, released_by=submission_id)
    db.execute(gone.where(schema.resources.c.key.startswith(Kind.REPLICA)))
    for serving in plan.replicas if status == Status.DEPLOYED else ():
        claims.claim(db, submission_id, serving.key)
        db.execute(schema.resources.update().filter_by(key=serving.key).values(state=State.READY))
