"""Copies one ledger into another in a single transaction."""

import sqlite3
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from sqlalchemy import Connection, Table, func, inspect, literal, select

from blocks.ledger import claims
from blocks.ledger.sql.database import SUBMISSIONS, Database
from blocks.ledger.sql.schema import metadata
from blocks.ledger.sql.schema.arena import votes
from blocks.ledger.sql.schema.auth import keys, sessions
from blocks.ledger.sql.schema.chats import refused_forms
from blocks.ledger.sql.schema.evaluation import trainings
from blocks.ledger.sql.schema.resources import resources, slot_uses, slots, tickets
from blocks.ledger.sql.schema.submissions import submissions
from domain.deployment.resources import Kind, State
from domain.errors import Conflict, StorageError
from domain.submission.lifecycle import Status
from domain.submission.plan import BlendPlan, Plan

_PAGE = 5000
_EPHEMERAL = (slots, slot_uses, tickets, sessions, refused_forms)
_COPIED = [table for table in metadata.sorted_tables if table not in _EPHEMERAL]


def require_empty(db: Connection) -> None:
    """Works on any schema version, so that a ledger can be rejected before it is migrated."""
    tables = (submissions, votes, trainings)
    if any(_has_rows(db, table) for table in tables):
        raise Conflict(
            "The ledger holds submissions or votes already.", "Use a new home or an empty database."
        )


def copy(source: Database, target: Database, plans: Mapping[str, Plan | BlendPlan]) -> None:
    """Copy all tables. Submissions listed in `plans` get the new plan and its replicas."""
    with source.read() as old, target.write(SUBMISSIONS) as new:
        require_empty(new)
        for table in reversed(_COPIED):  # Even an empty ledger has some rows, such as boards.
            if table is not keys:
                new.execute(table.delete())
        new.execute(keys.delete().where(keys.c.digest.in_(_digests(old))))
        for table in _COPIED:
            rows = old.execute(select(table).execution_options(yield_per=_PAGE))
            for page in rows.mappings().partitions():
                new.execute(table.insert(), list(map(dict, page)))
            _sync_id_sequence(new, table)
        for submission_id, plan in plans.items():
            _replan(new, submission_id, plan)


def export_sqlite(file: Path, target: Path) -> None:
    """Write a SQLite ledger to a single file that needs no write-ahead log."""
    try:
        with closing(sqlite3.connect(file)) as db:
            db.execute("VACUUM INTO ?", [str(target)])
    except sqlite3.Error as error:
        raise StorageError(f"{target}: {error}.") from None


def _has_rows(db: Connection, table: Table) -> bool:
    if not inspect(db).has_table(table.name):
        return False
    return bool(db.scalar(select(literal(1)).select_from(table).limit(1)))


def _digests(db: Connection) -> list[str]:
    return list(db.scalars(select(keys.c.digest)))


def _sync_id_sequence(db: Connection, table: Table) -> None:
    if db.dialect.name == "postgresql" and (column := table.autoincrement_column) is not None:
        sequence = func.pg_get_serial_sequence(table.name, column.name)
        db.execute(select(func.setval(sequence, func.max(column))))


def _replan(db: Connection, submission_id: str, plan: Plan | BlendPlan) -> None:
    update = submissions.update().filter_by(id=submission_id)
    update = update.values(plan=plan.model_dump(mode="json"))
    status = db.scalar(update.returning(submissions.c.status))
    claims.release(db, submission_id, [Kind.REPLICA])
    released = resources.delete().filter_by(state=State.DELETING, released_by=submission_id)
    db.execute(released.where(resources.c.key.startswith(Kind.REPLICA)))
    if status != Status.DEPLOYED:
        return
    for serving in plan.replicas:
        claims.claim(db, submission_id, serving.key)
        db.execute(resources.update().filter_by(key=serving.key).values(state=State.READY))
