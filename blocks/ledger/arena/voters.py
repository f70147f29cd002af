"""What screening found, and what admins have decided about voters and their groups."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, Select, Subquery, func, null, select, true, union_all

from blocks.ledger.arena.counting import (
    Filter,
    count_votes,
    counted,
    from_counted_sources,
    is_decided,
    screened,
    stored,
)
from blocks.ledger.sql.database import Database, now
from blocks.ledger.sql.schema.arena import boards, flags, source_decisions, votes
from blocks.ledger.sql.schema.auth import keys
from blocks.ledger.sql.schema.keeps import turns
from domain.arena.sources import (
    COLUMNS,
    DecidedSource,
    Decision,
    Finding,
    Flag,
    Kind,
    ScreeningReport,
    Source,
    SourceSummary,
)
from domain.arena.votes import Vote
from domain.errors import NotFound
from domain.submission.leaderboard import HUMAN_BOARD

GROUP_COLUMNS = ("developer_uid", "address")
MAX_ACTIVE = 10  # sources of each kind in a report
_HOW_TO_NAME = "Use an id that `paddock voters` shows, or file:NAME, or user:DEVELOPER/USER_ID."


class Voters:
    def __init__(self, database: Database, pseudonym: Callable[[str, str], str]) -> None:
        self._database = database
        self._pseudonym = pseudonym

    def find(self, text: str) -> Source:
        """Besides a source's id, this takes `file:NAME` and `user:DEVELOPER/USER_ID`."""
        kind, _, name = text.strip().partition(":")
        if kind == "file":
            return Source("voter", self._pseudonym("file", name))
        if kind == "user":
            developer, _, user_id = name.partition("/")
            return Source("voter", self._pseudonym(developer, user_id))
        return Source.parse(text)

    def votes_to_screen(self) -> Sequence[Sequence[Any]]:
        """The fields of each `Vote`, then its GROUP_COLUMNS."""
        query = select(*votes.c[*Vote._fields, *GROUP_COLUMNS]).order_by(votes.c.id)
        with self._database.read() as db:
            return db.execute(query.where(screened(db))).all()

    def cleared(self) -> set[Source]:
        """Admins' keys are cleared as groups too: they carry the users of the operator's app."""
        decided = select(*source_decisions.c["kind", "name"]).filter_by(decision="cleared")
        with self._database.read() as db:
            admins = db.scalars(select(keys.c.developer_uid).filter_by(admin=True)).all()
            cleared = {Source(*row) for row in db.execute(decided)}
        return cleared | {Source("developer", uid) for uid in admins}

    def flag(self, findings: Iterable[Finding], left_out: bool) -> list[Finding]:
        """Replace the flags, and return the findings whose source was not flagged before."""
        found = {each.source: each for each in findings}
        rows = [
            {
                **source._asdict(),
                "contestant": None if finding.all_votes else finding.contestant,
                "finding": finding.model_dump(),
                "left_out": left_out,
            }
            for source, finding in found.items()
        ]
        with self._database.write("flags") as db:
            old = {Source(*row) for row in db.execute(select(flags.c.kind, flags.c.name))}
            db.execute(flags.delete())
            if rows:
                db.execute(flags.insert(), rows)
        return [finding for source, finding in found.items() if source not in old]

    def decide(self, source: Source, decision: Decision, admin: str) -> DecidedSource:
        with self._database.read() as db:
            summary = next(_summaries(db, source.kind, [source.name]), None)
        if summary is None:
            raise NotFound(f"No vote came from {source}.", _HOW_TO_NAME)
        fields = {"decision": decision, "admin": admin, "timestamp": now()}
        with self._database.write(f"source {source}") as db:
            db.execute(source_decisions.delete().filter_by(**source._asdict()))
            db.execute(source_decisions.insert().values(**source._asdict(), **fields))
        return DecidedSource.model_validate(dict(summary) | fields)

    def left_out(self) -> int:
        """The number of votes that are flagged and left out, voided, or undone."""
        with self._database.read() as db:
            return _left_out(db)

    def report(self, screen_voters: bool) -> ScreeningReport:
        with self._database.read() as db:
            rows = db.execute(select(flags).where(~is_decided("voided", "cleared")))
            flagged = [Flag(**row.finding, left_out=row.left_out) for row in rows]
            return ScreeningReport(
                timestamp=db.scalar(select(boards.c.timestamp).filter_by(board=HUMAN_BOARD)),
                screen_voters=screen_voters,
                left_out=_left_out(db),
                flagged=tuple(sorted(flagged, key=lambda flag: -flag.evidence)),
                decided=tuple(sorted(_decided(db), key=lambda each: each.timestamp, reverse=True)),
                most_active=tuple(sorted(_most_active(db), key=lambda each: -each.votes)),
            )


def _left_out(db: Connection) -> int:
    return count_votes(db, stored(db)) - count_votes(db, counted(db))


def _decided(db: Connection) -> Iterator[DecidedSource]:
    for kind in COLUMNS:
        query = select(source_decisions).filter_by(kind=kind)
        rows = db.execute(query.where(source_decisions.c.decision != "screened")).mappings()
        if decisions := {row["name"]: row for row in rows}:
            for summary in _summaries(db, kind, list(decisions)):
                yield DecidedSource.model_validate(dict(summary) | dict(decisions[summary.name]))


def _most_active(db: Connection) -> Iterator[SourceSummary]:
    cast = _votes_and_turns(counted(db), from_counted_sources(db, turns))
    for kind in COLUMNS:
        query = _totals(cast, kind).order_by(func.count().desc(), "name")
        if kind != "voter":  # A group of one is listed as its voter.
            query = query.having(func.count(cast.c.voter.distinct()) > 1)
        for row in db.execute(query.limit(MAX_ACTIVE)).mappings():
            yield SourceSummary(kind=kind, **row)


def _summaries(db: Connection, kind: Kind, names: Sequence[str]) -> Iterator[SourceSummary]:
    cast = _votes_and_turns(stored(db), true())
    query = _totals(cast, kind).where(cast.c[COLUMNS[kind]].in_(names))
    return (SourceSummary(kind=kind, **row) for row in db.execute(query).mappings())


def _votes_and_turns(of_votes: Filter, of_turns: Filter) -> Subquery:
    """To keep a reply of the model `arena` is to vote too, so its users can be voided."""
    decided = select(turns.c.voter, turns.c.developer_uid, null()).where(
        turns.c.decided.is_not(None)
    )
    cast = select(*votes.c["voter", *GROUP_COLUMNS])
    return union_all(cast.where(of_votes), decided.where(of_turns)).subquery()


def _totals(cast: Subquery, kind: Kind) -> Select[Any, Any, Any]:
    name = cast.c[COLUMNS[kind]]
    voters = func.count(cast.c.voter.distinct())
    query = select(name.label("name"), voters.label("voters"), func.count().label("votes"))
    return query.where(name != "").group_by(name)
