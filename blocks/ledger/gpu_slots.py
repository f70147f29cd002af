"""Who holds each slot and who waits for one, and when each replica last crashed."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, Connection, exists, func, select

from blocks import progress
from blocks.ledger import leases
from blocks.ledger.sql.database import Database, now
from blocks.ledger.sql.schema import deaths, slot_uses, slots
from domain.deployment.gpu_slots import (
    Capacity,
    Drain,
    Holder,
    Occupant,
    SlotRequest,
    Take,
    Wait,
    Waiter,
    next_move,
)

_USES = (slot_uses.c.name == slots.c.name) & slot_uses.c.granted


class Slots:
    def __init__(self, database: Database) -> None:
        self._database = database

    @contextmanager
    def use(
        self,
        want: SlotRequest,
        capacity: Capacity,
        waiting: Callable[[str], None],
        put_to_sleep: Callable[[str], None],
        spare: Collection[str] = (),
    ) -> Iterator[int]:
        """Wait until `want` holds a slot, which it keeps during the block. Gives its number.

        Meanwhile `waiting` is told what for, and may raise to give up.
        """
        with leases.lease(self._database, slot_uses) as use:
            asleep = None
            while not isinstance(move := self._try(use, want, capacity, spare, asleep), Take):
                if isinstance(move, Drain) and not move.victim.users:
                    put_to_sleep(asleep := move.victim.name)
                    continue
                asleep = None
                waiting(move.reason if isinstance(move, Wait) else "a replica to finish its work")
                progress.mark()
                time.sleep(leases.POLL_SECONDS)
            try:
                yield move.number
            finally:
                with self._database.write(leases.LOCK) as db:
                    _touch(db, want)

    @contextmanager
    def use_if_awake(self, want: SlotRequest) -> Iterator[bool]:
        """Keep the replica from sleep during the block, if it is awake."""
        with leases.lease(self._database, slot_uses) as use:
            with self._database.write(leases.LOCK) as db:
                if awake := want.name in _awake(db):
                    _enter(db, use, want, granted=True)
                    _touch(db, want)
            yield awake

    def mark(self, name: str, occupant: Occupant, protected_seconds: float = 0) -> None:
        """A replica keeps its slot when nobody uses it. As a `JOB`, it gives it up."""
        protected = now() + timedelta(seconds=protected_seconds)
        with self._database.write(leases.LOCK) as db:
            row = slots.update().filter_by(name=name)
            db.execute(row.values(occupant=occupant))
            if occupant is Occupant.LOADING:
                db.execute(row.values(since=now()))
            db.execute(
                row.where(slots.c.protected_until < protected).values(protected_until=protected)
            )
            _sweep(db)

    def awake(self) -> set[str]:
        with self._database.read() as db:
            return _awake(db)

    def of(self, gpu_class: str) -> tuple[list[Holder], list[Waiter]]:
        with self._database.read() as db:
            holders, waiters = _holders(db, gpu_class), _waiters(db, gpu_class, _live())
        in_use = [each for each in holders if each.occupant is not Occupant.JOB or each.users]
        return in_use, list(waiters.values())

    def _try(
        self,
        use: str,
        want: SlotRequest,
        capacity: Capacity,
        spare: Collection[str],
        asleep: str | None,
    ) -> Take | Drain | Wait:
        mine = slot_uses.update().filter_by(id=use)
        with self._database.write(leases.LOCK) as db:
            _sweep(db)
            if not db.scalar(select(exists().where(slot_uses.c.id == use))):
                _enter(db, use, want, granted=False)
            if asleep and asleep == db.scalar(select(slot_uses.c.victim).filter_by(id=use)):
                db.execute(slots.delete().filter_by(name=asleep))
            holders, waiters = _holders(db, want.gpu_class), _waiters(db, want.gpu_class)
            held, me = {holder.name: holder for holder in holders}, waiters[use]
            if want.name in held and not held[want.name].draining:
                db.execute(mine.values(granted=True, victim=None))
                _touch(db, want)
                return Take(held[want.name].number)

            ahead = list(waiters.values())[: list(waiters).index(use)]
            move = next_move(me, ahead, holders, capacity, spare, now())
            db.execute(mine.values(victim=move.victim.name if isinstance(move, Drain) else None))
            if isinstance(move, Take):
                times = dict.fromkeys(("since", "last_used", "protected_until"), now())
                slot = {"number": move.number, "occupant": Occupant.JOB, **times}
                db.execute(slots.insert().values(**want.model_dump(), **slot))
                db.execute(mine.values(granted=True))
            return move


def _enter(db: Connection, use: str, want: SlotRequest, granted: bool) -> None:
    times = {"since": now(), "expires": leases.expiry()}
    db.execute(slot_uses.insert().values(id=use, granted=granted, **want.model_dump(), **times))


def _touch(db: Connection, want: SlotRequest) -> None:
    db.execute(slots.update().filter_by(name=want.name).values(last_used=now(), memory=want.memory))


def _live() -> ColumnElement[bool]:
    return slot_uses.c.expires >= now()


def _sweep(db: Connection) -> None:
    leases.drop_expired(db, slot_uses)
    db.execute(slots.delete().filter_by(occupant=Occupant.JOB).where(~exists().where(_USES)))


def _holders(db: Connection, gpu_class: str) -> list[Holder]:
    users = select(func.count()).select_from(slot_uses).where(_USES, _live()).scalar_subquery()
    draining = _is_draining()
    query = select(slots, users.label("users"), draining.label("draining"))
    rows = db.execute(query.where(slots.c.gpu_class == gpu_class).order_by(slots.c.number))
    return [Holder.model_validate(row) for row in rows.mappings()]


def _waiters(db: Connection, gpu_class: str, *conditions: ColumnElement[bool]) -> dict[str, Waiter]:
    query = select(slot_uses).filter_by(gpu_class=gpu_class, granted=False).where(*conditions)
    rows = db.execute(query.order_by(slot_uses.c.since, slot_uses.c.id)).mappings()
    return {row["id"]: Waiter.model_validate(row) for row in rows}


def _awake(db: Connection) -> set[str]:
    awake = select(slots.c.name).filter_by(occupant=Occupant.AWAKE)
    return set(db.scalars(awake.where(~_is_draining())))


def _is_draining() -> ColumnElement[bool]:
    return exists().where(slot_uses.c.victim == slots.c.name, _live())


REMEMBERED = timedelta(hours=1)


class Crashes:
    def __init__(self, database: Database) -> None:
        self._database = database

    def record(self, key: str) -> None:
        with self._database.write() as db:
            db.execute(deaths.delete().where(deaths.c.timestamp < now() - REMEMBERED))
            db.execute(deaths.insert().values(key=key, timestamp=now()))

    def recent(self, key: str) -> list[datetime]:
        """Oldest first."""
        query = select(deaths.c.timestamp).filter_by(key=key).order_by(deaths.c.timestamp)
        with self._database.read() as db:
            return list(db.scalars(query.where(deaths.c.timestamp >= now() - REMEMBERED)))

    def forget(self, key: str) -> None:
        with self._database.write() as db:
            db.execute(deaths.delete().filter_by(key=key))
