"""Battles and votes, including imported votes."""

import hmac
import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from pydantic import SecretStr
from sqlalchemy import Connection, Select, case, exists, func, select, union_all

from blocks.ledger.arena.counting import count_votes, counted, stored
from blocks.ledger.sql.database import Database, now
from blocks.ledger.sql.schema.arena import battles, finished_imports, flags, source_decisions, votes
from domain.arena.battle import Battle
from domain.arena.votes import Label, Matchup, Vote
from domain.errors import Conflict, NotFound

_PAGE = 1000
_DELETE_BATCH = 50


class Arena:
    def __init__(self, database: Database, secret: SecretStr) -> None:
        self._database = database
        self._secret = secret

    def pseudonym(self, *names: object) -> str:
        """A stable hash of `names`, keyed with this platform's secret."""
        key = self._secret.get_secret_value().encode()
        return hmac.new(key, json.dumps(names).encode(), "sha256").hexdigest()[:20]

    def open(self, battle: Battle) -> None:
        fields = battle.model_dump(exclude={"label"})
        with self._database.write() as db:
            db.execute(battles.insert().values(fields))

    def battle(self, battle_id: str, developer_uid: str) -> Battle:
        with self._database.read() as db:
            return _battle(db, battle_id, developer_uid)

    def vote(
        self, battle_id: str, developer_uid: str, label: Label, address: str | None = None
    ) -> Battle:
        """Repeating the same vote changes nothing, so a client may safely retry."""
        with self._database.write(_battle_lock(battle_id)) as db:
            battle = _battle(db, battle_id, developer_uid)
            if battle.label is None:
                vote = votes.insert().values(
                    **battle.model_dump(include={"a", "b", "voter", "developer_uid"}),
                    battle_id=battle.id,
                    label=label,
                    timestamp=now(),
                    conversation=battle.conversation_id,
                    length_a=len(battle.reply_a),
                    length_b=len(battle.reply_b),
                    address=self.pseudonym("address", address) if address else None,
                )
                db.execute(vote)
            elif battle.label != label:
                raise Conflict(f"This battle already has the vote {battle.label!r}.")
        return battle.model_copy(update={"label": label})

    def remove_unvoted(self, before: datetime) -> int:
        """Delete unvoted battles opened before `before`, and return their count."""
        unvoted = ~exists().where(votes.c.battle_id == battles.c.id)
        with self._database.read() as db:
            ids = db.scalars(
                select(battles.c.id).where(unvoted, battles.c.timestamp < before)
            ).all()
        for start in range(0, len(ids), _DELETE_BATCH):
            page = ids[start : start + _DELETE_BATCH]
            with self._database.write_in_background(*map(_battle_lock, page)) as db:
                db.execute(battles.delete().where(unvoted, battles.c.id.in_(page)))
        return len(ids)

    def votes(self) -> Sequence[Sequence[Any]]:
        """The fields of each `Vote` that counts, then the developer whose key cast it."""
        query = select(*(votes.c[name] for name in Vote._fields), votes.c.developer_uid)
        with self._database.read() as db:
            return db.execute(query.where(counted(db)).order_by(votes.c.id)).all()

    def vote_count(self) -> int:
        with self._database.read() as db:
            return vote_count(db)

    def revision(self) -> object:
        """A value that changes whenever there are new votes, or other votes count."""
        with self._database.read() as db:
            return (
                count_votes(db, stored(db)),
                db.scalar(select(func.max(source_decisions.c.timestamp))),
                set(db.execute(select(finished_imports.c.id, finished_imports.c.undone))),
                set(
                    db.execute(
                        select(*flags.c["kind", "name", "contestant"]).filter_by(left_out=True)
                    )
                ),
            )

    def head_to_head(self, name: str, limit: int) -> list[Matchup]:
        """Wins, draws and losses against the most frequent opponents."""
        with self._database.read() as db:
            as_a = _results(name, side="a", other_side="b").where(counted(db))
            as_b = _results(name, side="b", other_side="a").where(counted(db))
            games = union_all(as_a, as_b).subquery()
            counts = (func.count().filter(games.c.result == result) for result in (1, 0, -1))
            query = select(games.c.rival, *counts).group_by(games.c.rival)
            rows = db.execute(query.order_by(func.count().desc(), games.c.rival).limit(limit))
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
                rest = query.where(counted(db), votes.c.id > last)
                page = db.execute(rest.limit(_PAGE)).mappings().all()
            if not page:
                return
            yield from map(Battle.model_validate, page)
            last = page[-1]["vote_id"]


def vote_count(db: Connection) -> int:
    return count_votes(db, counted(db))


def _battle_lock(battle_id: str) -> str:
    return f"battle {battle_id}"


def _results(name: str, side: str, other_side: str) -> Select[Any, Any]:
    """The rival and result (1 win, 0 draw, -1 loss) of each vote with `name` on `side`."""
    result = case({side: 1, other_side: -1}, value=votes.c.label, else_=0)
    query = select(votes.c[other_side].label("rival"), result.label("result"))
    return query.where(votes.c[side] == name)


def _with_votes() -> Select[Any]:
    return select(battles, votes.c.label, votes.c.id.label("vote_id")).outerjoin(votes)


def _battle(db: Connection, battle_id: str, developer_uid: str) -> Battle:
    own = (battles.c.id == battle_id) & (battles.c.developer_uid == developer_uid)
    if row := db.execute(_with_votes().where(own)).mappings().first():
        return Battle.model_validate(row)
    raise NotFound(
        f"You have opened no battle {battle_id!r}, or it has expired without a vote.",
        "Open another.",
    )
