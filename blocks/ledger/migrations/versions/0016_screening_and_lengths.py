"""Ledger format 16: reply lengths, voter screening, and imports that can be undone."""

from bisect import bisect_right
from typing import Any
from uuid import uuid4

import sqlalchemy as sa
from alembic import op

revision = "0016"
down_revision = "0015"

_Time = sa.DateTime(timezone=True)
_votes = sa.table(
    "votes", sa.column("battle_id"), sa.column("import_id"), sa.column("timestamp", _Time)
)
_fingerprints = sa.table(
    "imports",
    sa.column("fingerprint"),
    sa.column("cluster_prefix"),
    sa.column("import_id"),
    sa.column("timestamp", _Time),
)


def upgrade() -> None:
    for side in "ab":
        op.add_column("votes", sa.Column(f"length_{side}", sa.Integer()))
        reply = f"SELECT length(reply_{side}) FROM battles WHERE battles.id = votes.battle_id"
        op.execute(f"UPDATE votes SET length_{side} = ({reply}) WHERE battle_id IS NOT NULL")
    op.add_column("votes", sa.Column("address", sa.Text()))
    op.add_column("imports", sa.Column("import_id", sa.Text()))
    op.add_column("boards", sa.Column("left_out", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("boards", sa.Column("length_effect", sa.JSON(none_as_null=True)))
    op.create_table(
        "flags",
        sa.Column("kind", sa.Text(), primary_key=True),
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("contestant", sa.Text()),
        sa.Column("finding", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("left_out", sa.Boolean(), nullable=False),
    )
    op.create_table(
        "source_decisions",
        sa.Column("kind", sa.Text(), primary_key=True),
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("decision", sa.Text(), nullable=False),
        sa.Column("admin", sa.Text(), nullable=False),
        sa.Column("timestamp", _Time, nullable=False),
    )
    finished_imports = op.create_table(
        "finished_imports",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("timestamp", _Time, nullable=False),
        sa.Column("file_name", sa.Text()),
        sa.Column("votes", sa.Integer(), nullable=False),
        sa.Column("extends", sa.Text()),
        sa.Column("undone", _Time),
        sa.Column("replaced_by", sa.Text()),
    )
    _name_old_imports()
    found = _stored_imports()
    _link_fingerprints(found)
    op.bulk_insert(finished_imports, found)


def _name_old_imports() -> None:
    """Before format 8 an import had no id, but all of its votes had one timestamp."""
    db = op.get_bind()
    unnamed = _votes.c.battle_id.is_(None) & _votes.c.import_id.is_(None)
    for timestamp in db.scalars(sa.select(_votes.c.timestamp).where(unnamed).distinct()).all():
        its_votes = _votes.update().where(unnamed, _votes.c.timestamp == timestamp)
        db.execute(its_votes.values(import_id=uuid4().hex[:12]))


def _stored_imports() -> list[dict[str, Any]]:
    unfinished = sa.table("unfinished_imports", sa.column("id")).select()
    query = (
        sa.select(
            _votes.c.import_id.label("id"),
            sa.func.min(_votes.c.timestamp).label("timestamp"),
            sa.func.count().label("votes"),
            sa.null().label("extends"),
        )
        .where(_votes.c.import_id.is_not(None), _votes.c.import_id.not_in(unfinished))
        .group_by(_votes.c.import_id)
        .order_by("timestamp")
    )
    return [dict(row) for row in op.get_bind().execute(query).mappings()]


def _link_fingerprints(found: list[dict[str, Any]]) -> None:
    """Imports run one at a time, and each stores its fingerprints when it ends.

    The imports of a file that grew share a cluster prefix, except before format 8.
    """
    db = op.get_bind()
    starts = [each["timestamp"] for each in found]
    linked = set()
    latest: dict[str, str] = {}  # by cluster prefix
    for row in db.execute(sa.select(_fingerprints).order_by(_fingerprints.c.timestamp)).all():
        index = bisect_right(starts, row.timestamp) - 1
        if index >= 0 and index not in linked:
            linked.add(index)
            if row.cluster_prefix:
                found[index]["extends"] = latest.get(row.cluster_prefix)
            latest[row.cluster_prefix] = found[index]["id"]
        link = _fingerprints.update().filter_by(fingerprint=row.fingerprint)
        db.execute(link.values(import_id=latest.get(row.cluster_prefix)))
