"""What scores are measured with: the operator's probes, and the method that was chosen last."""

from typing import Any

from sqlalchemy import Connection, select

from blocks.ledger.database import Database
from blocks.ledger.schema import scoring
from domain.probes import ProbeSet


class Scoring:
    def __init__(self, database: Database) -> None:
        self._database = database

    def probe_set(self) -> ProbeSet:
        with self._database.read() as db:
            stored = _get(db, "probes")
        return ProbeSet(**stored) if stored else ProbeSet.built_in()

    def use_probes(self, probes: ProbeSet | None) -> None:
        with self._database.write("scoring") as db:
            _set(db, "probes", probes and probes.model_dump(mode="json"))

    def use_method(self, method: str) -> None:
        with self._database.write("scoring") as db:
            _set(db, "method", method)

    def method(self) -> str | None:
        with self._database.read() as db:
            return current_method(db)


def current_method(db: Connection) -> str | None:
    """Only scores by this method are ranked together."""
    found: str | None = _get(db, "method")
    return found


def _get(db: Connection, name: str) -> Any:
    return db.scalar(select(scoring.c.value).filter_by(name=name))


def _set(db: Connection, name: str, value: Any) -> None:
    db.execute(scoring.delete().filter_by(name=name))
    if value is not None:
        db.execute(scoring.insert().values(name=name, value=value))
