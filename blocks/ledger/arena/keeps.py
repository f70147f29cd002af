"""The replies of the model `arena`, and which of them were kept."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, Select, func, select, tuple_

from blocks.ledger.arena.counting import from_counted_sources
from blocks.ledger.sql.database import Database, now
from blocks.ledger.sql.schema.keeps import keep_rates, offers, turns
from domain.arena.keeps.board import KeepRates
from domain.arena.keeps.history import Match
from domain.arena.keeps.turn import Offer, Turn
from domain.chat.conversation import Conversation

MAX_CANDIDATES = 50  # the latest turns that one lookup returns
OUTCOME_COLUMNS = (
    *("submission_id", "pool", "position", "kept"),
    *("conversation_id", "developer_uid", "counts"),
)
_PAGE = 200

_WITHOUT_CONVERSATION = select(*(column for column in turns.c if column.name != "conversation"))


class Keeps:
    def __init__(self, database: Database) -> None:
        self._database = database

    def with_context(self, context: str) -> list[Turn]:
        return self._latest(_WITHOUT_CONVERSATION.where(turns.c.context == context))

    def with_reply(self, fingerprint: str) -> list[Turn]:
        having = select(offers.c.turn_id).filter_by(fingerprint=fingerprint)
        return self._latest(_WITHOUT_CONVERSATION.where(turns.c.id.in_(having)))

    def add(
        self,
        turn: Turn,
        new: Sequence[Offer],
        conversation: Conversation,
        fingerprint: Callable[[str], str],
    ) -> None:
        """Append replies to a turn, which is stored first if it is new."""
        with self._database.write(_turn_lock(turn.id)) as db:
            count = select(func.count()).select_from(offers).filter_by(turn_id=turn.id)
            earlier = db.execute(count).scalar_one()
            if not earlier:
                db.execute(turns.insert().values(turn.model_dump(exclude={"offers"})))
            compared = conversation.model_dump() if earlier + len(new) > 1 else None
            changes = {"timestamp": now(), "conversation": compared}
            db.execute(turns.update().filter_by(id=turn.id).values(changes))
            rows = [
                offer.model_dump()
                | {"turn_id": turn.id, "position": position, "fingerprint": fingerprint(offer.text)}
                for position, offer in enumerate(new, start=earlier + 1)
            ]
            db.execute(offers.insert(), rows)

    def keep(self, match: Match) -> None:
        """Keeping a reply again changes nothing, so a client may safely retry."""
        turn_id = match.turn.id
        with self._database.write(_turn_lock(turn_id)) as db:
            for turn in _read(db, _WITHOUT_CONVERSATION.where(turns.c.id == turn_id)):
                for offer in turn.keeping(match.offer.position, match.edited).offers:
                    row = offers.update().filter_by(turn_id=turn_id, position=offer.position)
                    db.execute(row.values(outcome=offer.outcome, edited=offer.edited))
                db.execute(turns.update().filter_by(id=turn_id).values(decided=now()))

    def last_decision(self) -> datetime | None:
        with self._database.read() as db:
            latest: datetime | None = db.scalar(select(func.max(turns.c.decided)))
        return latest

    def outcomes(self) -> Sequence[Sequence[Any]]:
        """The `OUTCOME_COLUMNS` of every reply that was kept or discarded."""
        with self._database.read() as db:
            query = select(
                *offers.c["submission_id", "pool", "position"],
                offers.c.outcome == "kept",
                *turns.c["conversation_id", "developer_uid"],
                from_counted_sources(db, turns),
            )
            return db.execute(query.join(turns).where(offers.c.outcome.is_not(None))).all()

    def compared(self, developer_uid: str | None = None) -> Iterator[Turn]:
        """The decided turns that count and had several replies, oldest first, a page at a time."""
        order = (turns.c.timestamp, turns.c.id)
        query = select(turns).where(turns.c.decided.is_not(None), turns.c.conversation.is_not(None))
        if developer_uid is not None:
            query = query.filter_by(developer_uid=developer_uid)
        rest = query
        while True:
            with self._database.read() as db:
                counted = rest.where(from_counted_sources(db, turns))
                page = _read(db, counted.order_by(*order).limit(_PAGE))
            if not page:
                return
            yield from page
            rest = query.where(tuple_(*order) > (page[-1].timestamp, page[-1].id))

    def remove_undecided(self, before: datetime) -> int:
        """Delete the turns that nobody has gone on from since `before`, and return their count."""
        expired = (turns.c.decided.is_(None), turns.c.timestamp < before)
        with self._database.read() as db:
            ids = db.scalars(select(turns.c.id).where(*expired)).all()
        for start in range(0, len(ids), _PAGE):
            page = ids[start : start + _PAGE]
            with self._database.write_in_background(*map(_turn_lock, page)) as db:
                db.execute(turns.delete().where(*expired, turns.c.id.in_(page)))
        return len(ids)

    def publish(self, board: KeepRates) -> None:
        with self._database.write("keep rates") as db:
            db.execute(keep_rates.delete())
            document = board.model_dump(mode="json", exclude={"timestamp"})
            db.execute(keep_rates.insert().values(timestamp=now(), board=document))

    def board(self) -> KeepRates:
        with self._database.read() as db:
            row = db.execute(select(keep_rates)).first()
        return KeepRates(timestamp=row.timestamp, **row.board) if row else KeepRates()

    def _latest(self, query: Select[*tuple[Any, ...]]) -> list[Turn]:
        with self._database.read() as db:
            return _read(db, query.order_by(turns.c.timestamp.desc()).limit(MAX_CANDIDATES))


def _read(db: Connection, query: Select[*tuple[Any, ...]]) -> list[Turn]:
    rows = db.execute(query).mappings().all()
    theirs = select(offers).where(offers.c.turn_id.in_([row["id"] for row in rows]))
    by_turn = defaultdict(list)
    for offer in db.execute(theirs.order_by(offers.c.position)).mappings():
        by_turn[offer["turn_id"]].append(Offer.model_validate(offer))
    return [Turn(**row, offers=tuple(by_turn[row["id"]])) for row in rows]


def _turn_lock(turn_id: str) -> str:
    return f"turn {turn_id}"
