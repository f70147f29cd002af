"""GPU slot holders and their queue, and each replica's recent crashes."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, Connection, exists, func, select

from blocks import progress
from blocks.ledger import leases
from blocks.ledger.sql.database import Database, now
from blocks.ledger.sql.schema.resources import deaths, slot_uses, slots
from domain.deployment.gpu_slots import (
    Capacity,
    Drain,
    Holder,
    Occupant,
    SlotRequest,
    Take,
    Wait,
    Waiter,
    next_action,
)

_USES = (slot_uses.c.name == slots.c.name) & slot_uses.c.granted


class Slots:
    def __init__(self, database: Database) -> None:
        self._database = database

    @contextmanager
    def use(
        self,
        request: SlotRequest,
        capacity: Capacity,
        waiting: Callable[[str], None],
        put_to_sleep: Callable[[str], None],
        keep_awake: Collection[str] = (),
    ) -> Iterator[int]:
        """Wait for a slot, and hold it inside the `with` block. Yields the slot's number.

        While queued, `waiting` is called with the reason, and may raise to cancel.
        """
        with leases.lease(self._database, slot_uses) as use:
            asleep = None
            while True:
                move = self._try(use, request, capacity, keep_awake, asleep)
                if isinstance(move, Take):
                    break
                if isinstance(move, Drain) and not move.victim.users:
                    asleep = move.victim.name
                    put_to_sleep(asleep)
                    continue
                asleep = None
                waiting(move.reason if isinstance(move, Wait) else "a replica to finish its work")
                progress.mark()
                time.sleep(leases.POLL_SECONDS)
            try:
                yield move.number
            finally:
                with self._database.write(leases.LOCK) as db:
                    _touch(db, request)

    @contextmanager
    def use_if_awake(self, request: SlotRequest) -> Iterator[bool]:
        """Yield whether the replica is awake. If so, it stays awake inside the `with` block."""
        with leases.lease(self._database, slot_uses) as use:
            with self._database.write(leases.LOCK) as db:
                awake = request.name in _awake(db)
                if awake:
                    self._add_use(db, use, request, granted=True)
                    _touch(db, request)
            yield awake

    def mark(self, name: str, occupant: Occupant, protected_seconds: float = 0) -> None:
        """Set the slot's occupant. An idle replica keeps its slot; an idle `JOB` releases it."""
        protected = now() + timedelta(seconds=protected_seconds)
        with self._database.write(leases.LOCK) as db:
            row = slots.update().filter_by(name=name)
            db.execute(row.values(occupant=occupant))
            if occupant is Occupant.LOADING:
                db.execute(row.values(since=now()))
            db.execute(
                row.where(slots.c.protected_until < protected).values(protected_until=protected)
            )
            _drop_unused(db)

    def awake(self) -> set[str]:
        with self._database.read() as db:
            return _awake(db)

    def of(self, gpu_class: str) -> tuple[list[Holder], list[Waiter]]:
        with self._database.read() as db:
            holders = _holders(db, gpu_class)
            waiters = _waiters(db, gpu_class, _live())
        in_use = [each for each in holders if each.occupant is not Occupant.JOB or each.users]
        return in_use, list(waiters.values())

    def _add_use(self, db: Connection, use: str, request: SlotRequest, granted: bool) -> None:
        times = {"since": now(), "expires": leases.expiry(self._database)}
        db.execute(
            slot_uses.insert().values(id=use, granted=granted, **request.model_dump(), **times)
        )

    def _try(
        self,
        use: str,
        request: SlotRequest,
        capacity: Capacity,
        keep_awake: Collection[str],
        asleep: str | None,
    ) -> Take | Drain | Wait:
        update_use = slot_uses.update().filter_by(id=use)
        with self._database.write(leases.LOCK) as db:
            _drop_unused(db)
            if not db.scalar(select(exists().where(slot_uses.c.id == use))):
                self._add_use(db, use, request, granted=False)
            if asleep and asleep == db.scalar(select(slot_uses.c.victim).filter_by(id=use)):
                db.execute(slots.delete().filter_by(name=asleep))
            holders = _holders(db, request.gpu_class)
            waiters = _waiters(db, request.gpu_class)
            held = {holder.name: holder for holder in holders}
            if request.name in held and not held[request.name].draining:
                db.execute(update_use.values(granted=True, victim=None))
                _touch(db, request)
                return Take(held[request.name].number)

            ahead = list(waiters.values())[: list(waiters).index(use)]
            move = next_action(waiters[use], ahead, holders, capacity, keep_awake, now())
            db.execute(
                update_use.values(victim=move.victim.name if isinstance(move, Drain) else None)
            )
            if isinstance(move, Take):
                times = dict.fromkeys(("since", "last_used", "protected_until"), now())
                slot = {"number": move.number, "occupant": Occupant.JOB, **times}
                db.execute(slots.insert().values(**request.model_dump(), **slot))
                db.execute(update_use.values(granted=True))
            return move


def _touch(db: Connection, request: SlotRequest) -> None:
    db.execute(
        slots.update().filter_by(name=request.name).values(last_used=now(), memory=request.memory)
    )


def _live() -> ColumnElement[bool]:
    return slot_uses.c.expires >= now()


def _drop_unused(db: Connection) -> None:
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


CRASH_HISTORY = timedelta(hours=1)


class Crashes:
    def __init__(self, database: Database) -> None:
        self._database = database

    def record(self, key: str) -> None:
        with self._database.write() as db:
            db.execute(deaths.delete().where(deaths.c.timestamp < now() - CRASH_HISTORY))
            db.execute(deaths.insert().values(key=key, timestamp=now()))

    def recent(self, key: str) -> list[datetime]:
        """Oldest first."""
        query = select(deaths.c.timestamp).filter_by(key=key).order_by(deaths.c.timestamp)
        with self._database.read() as db:
            return list(db.scalars(query.where(deaths.c.timestamp >= now() - CRASH_HISTORY)))

    def forget(self, key: str) -> None:
        with self._database.write() as db:
            db.execute(deaths.delete().filter_by(key=key))
