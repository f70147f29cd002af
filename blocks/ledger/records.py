"""Loads submission records in batches, from one snapshot of the ledger."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from sqlalchemy import Connection, Table, select

from blocks.ledger import aliases
from blocks.ledger.arena import feedback
from blocks.ledger.arena.leaderboards import read_standings
from blocks.ledger.evaluation.safety_scores import current_method
from blocks.ledger.sql.database import Database
from blocks.ledger.sql.schema import submissions as tables
from blocks.ledger.submissions import parse, unknown
from domain.arena.feedback import Thumbs
from domain.submission.leaderboard import HUMAN_BOARD, LENGTH_BOARD
from domain.submission.lifecycle import Transition
from domain.submission.record import Record, Thresholds
from domain.submission.record_rules import make_record
from domain.submission.submission import Developer, Run, Stage
from domain.values import Value

V = TypeVar("V", bound=Value)

_PAGE = 500


class Records:
    def __init__(self, database: Database, thresholds: Thresholds) -> None:
        self._database = database
        self._thresholds = thresholds

    def get(self, submission_id: str, public: bool = False) -> Record:
        return self.many([submission_id], public)[0]

    def many(
        self, ids: Sequence[str], public: bool = False, reader: Developer | None = None
    ) -> list[Record]:
        """In order. With `public`, only owners see history, failures, replies and URLs."""
        with self._database.read() as db:
            pages = (ids[start : start + _PAGE] for start in range(0, len(ids), _PAGE))
            return [record for page in pages for record in self._page(db, page, public, reader)]

    def _page(
        self, db: Connection, ids: Sequence[str], public: bool, reader: Developer | None
    ) -> list[Record]:
        rows = db.execute(select(tables.submissions).where(tables.submissions.c.id.in_(ids)))
        submissions = {row["id"]: parse(row) for row in rows.mappings()}
        if missing := [name for name in ids if name not in submissions]:
            raise unknown(missing[0])
        standings = read_standings(db, HUMAN_BOARD, ids)
        length_controlled = read_standings(db, LENGTH_BOARD, ids)
        thumbs = feedback.totals(db, ids)
        runs = _grouped(db, tables.runs, Run, ids)
        detailed = set(ids)
        if public:
            detailed = {name for name in ids if reader and reader.can_access(submissions[name])}
        history = _grouped(db, tables.transitions, Transition, list(detailed))
        stages = _grouped(db, tables.stages, Stage, list(detailed))
        for name in submissions.keys() - detailed:  # Failures may reveal paths and hosts.
            defects = submissions[name].defects
            hidden = {"failure": None, "defects": defects and defects.without_examples()}
            submissions[name] = submissions[name].model_copy(update=hidden)
            runs[name] = [Run(flow=run.flow, outcome=run.outcome) for run in runs[name]]
        method = current_method(db)
        alias_names = aliases.names_by_submission(db, ids)
        records = [
            make_record(
                submissions[name],
                self._thresholds,
                history[name],
                runs[name],
                stages[name],
                standings.get(name),
                thumbs.get(name, Thumbs()),
                method,
                alias_names[name],
                length_controlled.get(name),
            )
            for name in ids
        ]
        return [each if each.submission_id in detailed else _without_url(each) for each in records]


def _without_url(record: Record) -> Record:
    if record.endpoint is None:
        return record
    public = record.endpoint.model_copy(update={"url": None, "extra_body": None})
    return record.model_copy(update={"endpoint": public})


def _grouped(db: Connection, table: Table, kind: type[V], ids: Sequence[str]) -> dict[str, list[V]]:
    query = select(table).where(table.c.submission_id.in_(ids)).order_by(*table.primary_key)
    groups = defaultdict(list)
    for row in db.execute(query).mappings():
        groups[row["submission_id"]].append(kind.model_validate(row))
    return groups
