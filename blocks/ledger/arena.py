"""Battles, and the votes on them or from files."""

import hmac
import json
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import SecretStr
from sqlalchemy import Connection, Select, case, func, select, union_all

from blocks.ledger.database import Database, now
from blocks.ledger.schema import battles, imports, votes
from domain.battle import Battle
from domain.errors import Conflict, NotFound
from domain.vote_file import VoteFile
from domain.votes import Label, Matchup, Vote, already_imported, fingerprints

_PAGE = 1000


class Arena:
    def __init__(self, database: Database, secret: SecretStr) -> None:
        self._database, self._secret = database, secret

    def pseudonym(self, *names: object) -> str:
        """The same for the same names, and of no use without this platform's secret."""
        key = self._secret.get_secret_value().encode()
        return hmac.new(key, json.dumps(names).encode(), "sha256").hexdigest()[:20]

    def open(self, battle: Battle) -> None:
        fields = battle.model_dump(exclude={"label"})
        with self._database.write() as db:
            db.execute(battles.insert().values(fields))

    def battle(self, battle_id: str, developer_uid: str) -> Battle:
        with self._database.read() as db:
            return _battle(db, battle_id, developer_uid)

    def vote(self, battle_id: str, developer_uid: str, label: Label) -> Battle:
        """The same vote again changes nothing, so a client may safely retry."""
        with self._database.write() as db:
            battle = _battle(db, battle_id, developer_uid)
            if battle.label is None:
                fields = battle.model_dump(include={"a", "b", "voter", "developer_uid"})
                cast = {"label": label, "timestamp": now(), "conversation": battle.conversation_id}
                db.execute(votes.insert().values(battle_id=battle.id, **fields, **cast))
            elif battle.label != label:
                raise Conflict(f"This battle already has the vote {battle.label!r}.")
        return battle.model_copy(update={"label": label})

    def import_votes(self, file: VoteFile) -> int:
        """Store those that no earlier file held, in one transaction. Gives their number."""
        voters = {
            name: self.pseudonym("file", name) for name in {v.voter for v in file.votes} if name
        }
        marks = fingerprints(file.rows)
        with self._database.write() as db:
            known = set(db.scalars(select(imports.c.fingerprint)))
            new, timestamp = file.votes[already_imported(file.rows, known) :], now()
            for start in range(0, len(new), _PAGE):
                page = [
                    vote._asdict() | {"voter": voters.get(vote.voter, ""), "timestamp": timestamp}
                    for vote in new[start : start + _PAGE]
                ]
                db.execute(votes.insert(), page)
            for mark in marks - known:
                db.execute(imports.insert().values(fingerprint=mark, timestamp=timestamp))
        return len(new)

    def votes(self) -> Sequence[Sequence[Any]]:
        """The fields of each `Vote`, then the developer whose key cast it."""
        query = select(*(votes.c[name] for name in Vote._fields), votes.c.developer_uid)
        with self._database.read() as db:
            return db.execute(query.order_by(votes.c.id)).all()

    def head_to_head(self, name: str, limit: int) -> list[Matchup]:
        """Against the rivals that it has met most often."""
        sides = (
            select(
                votes.c[other].label("rival"),
                case({own: 1, other: -1}, value=votes.c.label, else_=0).label("result"),
            ).where(votes.c[own] == name)
            for own, other in ("ab", "ba")
        )
        met = union_all(*sides).subquery()
        counts = (func.count().filter(met.c.result == result) for result in (1, 0, -1))
        query = select(met.c.rival, *counts).group_by(met.c.rival)
        with self._database.read() as db:
            rows = db.execute(query.order_by(func.count().desc(), met.c.rival).limit(limit))
            return [Matchup(*row) for row in rows]

    def won(self, submission_id: str | None = None) -> Iterator[Battle]:
        """The battles in which one reply was preferred to another, a page at a time."""
        query = _with_votes().where(votes.c.label.in_(("a", "b")))
        query = query.where(battles.c.reply_a != battles.c.reply_b).order_by(votes.c.id)
        if submission_id:
            query = query.where((votes.c.a == submission_id) | (votes.c.b == submission_id))
        last = 0
        while True:
            with self._database.read() as db:
                page = db.execute(query.where(votes.c.id > last).limit(_PAGE)).mappings().all()
            if not page:
                return
            yield from map(Battle.model_validate, page)
            last = page[-1]["vote_id"]


def _with_votes() -> Select[Any]:
    return select(battles, votes.c.label, votes.c.id.label("vote_id")).outerjoin(votes)


def _battle(db: Connection, battle_id: str, developer_uid: str) -> Battle:
    own = (battles.c.id == battle_id) & (battles.c.developer_uid == developer_uid)
    if row := db.execute(_with_votes().where(own)).mappings().first():
        return Battle.model_validate(row)
    raise NotFound(f"You have opened no battle {battle_id!r}.")
