"""The family-friendly score's probe set, current method and samples."""

from typing import Any

from sqlalchemy import Connection, select

from blocks.ledger.sql.database import Database
from blocks.ledger.sql.schema.evaluation import samples, scoring
from domain.evaluation.probes import ProbeSet
from domain.submission.friendliness import Sample, Score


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
    """The scoring method in use. Only its scores are ranked."""
    found: str | None = _get(db, "method")
    return found


def _get(db: Connection, name: str) -> Any:
    return db.scalar(select(scoring.c.value).filter_by(name=name))


def _set(db: Connection, name: str, value: Any) -> None:
    db.execute(scoring.delete().filter_by(name=name))
    if value is not None:
        db.execute(scoring.insert().values(name=name, value=value))


class Samples:
    def __init__(self, database: Database) -> None:
        self._database = database

    def save(self, submission_id: str, method: str, *saved: Sample) -> None:
        series = {"submission_id": submission_id, "method": method}
        with self._database.write(f"samples of {submission_id}") as db:
            for sample in saved:
                db.execute(samples.delete().filter_by(**series, number=sample.number))
                db.execute(samples.insert().values(**series, **sample.model_dump()))

    def flagged(self, submission_id: str, score: Score | None) -> list[Sample]:
        """The replies behind the score that were not family friendly, the riskiest first."""
        scored = self.of(submission_id, score.method) if score else []
        flagged = [each for each in scored if each.verdict and not each.verdict.family_friendly]
        return sorted(flagged, key=lambda sample: -sample.verdict.risk if sample.verdict else 0)

    def of(self, submission_id: str, method: str) -> list[Sample]:
        query = select(samples).filter_by(submission_id=submission_id, method=method)
        with self._database.read() as db:
            rows = db.execute(query.order_by(samples.c.number)).mappings()
            return [Sample.model_validate(row) for row in rows]
