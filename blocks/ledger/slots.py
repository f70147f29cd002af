"""Who holds each slot, who uses it, and who waits for one. `domain.slots` has the rule."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta

from sqlalchemy import Connection, exists, func, select

from blocks.ledger import leases
from blocks.ledger.database import Database, now
from blocks.ledger.schema import slot_uses, slots
from domain.slots import Drain, Holder, Occupant, Take, Wait, Waiter, Want, next_move

_USES = (slot_uses.c.name == slots.c.name) & slot_uses.c.granted


class Slots:
    def __init__(self, database: Database) -> None:
        self._database = database

    @contextmanager
    def use(
        self,
        want: Want,
        capacity: int,
        waiting: Callable[[str], None],
        put_to_sleep: Callable[[str], None],
        spare: Collection[str] = (),
    ) -> Iterator[int]:
        """Wait until `want` holds a slot, which it keeps during the block. Gives its number.

        Meanwhile `waiting` is told what for, and may raise to give up.
        """
        with self._lease() as use:
            asleep = None
            while not isinstance(move := self._try(use, want, capacity, spare, asleep), Take):
                if isinstance(move, Drain) and not move.victim.users:
                    put_to_sleep(asleep := move.victim.name)
                    continue
                waiting(move.reason if isinstance(move, Wait) else "a replica to finish its work")
                time.sleep(leases.POLL_SECONDS)
            yield move.number

    @contextmanager
    def use_if_awake(self, wants: Collection[Want]) -> Iterator[bool]:
        """Keep these replicas from sleep during the block, if all are awake."""
        with self._lease() as use:
            with self._database.write() as db:
                awake = _awake(db) >= {want.name for want in wants}
                for want in wants if awake else ():
                    _enter(db, use, want, granted=True)
            yield awake

    def mark(self, name: str, occupant: Occupant, protected_seconds: float = 0) -> None:
        """A replica keeps its slot when nobody uses it. As a `JOB`, it gives it up."""
        protected = now() + timedelta(seconds=protected_seconds)
        with self._database.write() as db:
            row = slots.update().filter_by(name=name)
            db.execute(row.values(occupant=occupant))
            db.execute(
                row.where(slots.c.protected_until < protected).values(protected_until=protected)
            )
            _sweep(db)

    def awake(self) -> set[str]:
        with self._database.read() as db:
            return _awake(db)

    def of(self, gpu_class: str) -> tuple[list[Holder], list[Waiter]]:
        with self._database.write() as db:
            _sweep(db)
            return _holders(db, gpu_class), list(_waiters(db, gpu_class).values())

    @contextmanager
    def _lease(self) -> Iterator[str]:
        with leases.lease(self._database, slot_uses) as use:
            try:
                yield use
            finally:
                with self._database.write() as db:
                    used = exists().where(_USES, slot_uses.c.id == use)
                    db.execute(slots.update().where(used).values(last_used=now()))

    def _try(
        self, use: str, want: Want, capacity: int, spare: Collection[str], asleep: str | None
    ) -> Take | Drain | Wait:
        mine = slot_uses.update().filter_by(id=use)
        with self._database.write() as db:
            _sweep(db)
            if not db.scalar(select(exists().where(slot_uses.c.id == use))):
                _enter(db, use, want, granted=False)
            holders, waiters = _holders(db, want.gpu_class), _waiters(db, want.gpu_class)
            held, me = {holder.name: holder for holder in holders}, waiters[use]
            if want.name in held and not held[want.name].draining:
                db.execute(mine.values(granted=True, victim=None))
                return Take(held[want.name].number)

            ahead = list(waiters.values())[: list(waiters).index(use)]
            if asleep and asleep == me.victim and asleep in held:
                db.execute(slots.delete().filter_by(name=asleep))
                move: Take | Drain | Wait = Take(held[asleep].number)
            else:
                move = next_move(me, ahead, holders, capacity, spare, now())
            db.execute(mine.values(victim=move.victim.name if isinstance(move, Drain) else None))
            if isinstance(move, Take):
                times = dict.fromkeys(("since", "last_used", "protected_until"), now())
                slot = {"number": move.number, "occupant": Occupant.JOB, **times}
                db.execute(slots.insert().values(**want.model_dump(), **slot))
                db.execute(mine.values(granted=True))
            return move


def _enter(db: Connection, use: str, want: Want, granted: bool) -> None:
    times = {"since": now(), "expires": leases.expiry()}
    db.execute(slot_uses.insert().values(id=use, granted=granted, **want.model_dump(), **times))


def _sweep(db: Connection) -> None:
    leases.drop_expired(db, slot_uses)
    db.execute(slots.delete().filter_by(occupant=Occupant.JOB).where(~exists().where(_USES)))


def _holders(db: Connection, gpu_class: str) -> list[Holder]:
    users = select(func.count()).select_from(slot_uses).where(_USES).scalar_subquery()
    draining = exists().where(slot_uses.c.victim == slots.c.name)
    query = select(slots, users.label("users"), draining.label("draining"))
    rows = db.execute(query.where(slots.c.gpu_class == gpu_class).order_by(slots.c.number))
    return [Holder.model_validate(row) for row in rows.mappings()]


def _waiters(db: Connection, gpu_class: str) -> dict[str, Waiter]:
    query = select(slot_uses).filter_by(gpu_class=gpu_class, granted=False)
    rows = db.execute(query.order_by(slot_uses.c.since, slot_uses.c.id)).mappings()
    return {row["id"]: Waiter.model_validate(row) for row in rows}


def _awake(db: Connection) -> set[str]:
    draining = exists().where(slot_uses.c.victim == slots.c.name, slot_uses.c.expires > now())
    return set(db.scalars(select(slots.c.name).filter_by(occupant=Occupant.AWAKE).where(~draining)))
