"""The replies behind a family-friendly score, stored one by one so that scoring can resume."""

from sqlalchemy import select

from blocks.ledger.database import Database
from blocks.ledger.schema import samples
from domain.friendliness import Sample, Score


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
        taken = self.of(submission_id, score.method) if score else []
        flagged = (s for s in taken if s.verdict and not s.verdict.family_friendly)
        return sorted(flagged, key=lambda sample: -sample.verdict.risk if sample.verdict else 0)

    def of(self, submission_id: str, method: str) -> list[Sample]:
        query = select(samples).filter_by(submission_id=submission_id, method=method)
        with self._database.read() as db:
            rows = db.execute(query.order_by(samples.c.number)).mappings()
            return [Sample.model_validate(row) for row in rows]
