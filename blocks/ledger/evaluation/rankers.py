"""Reward model trainings. The newest promoted one is the default ranker."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import to_jsonable_python
from sqlalchemy import func, select

from blocks.ledger.runs import is_open
from blocks.ledger.sql.database import Database, now
from blocks.ledger.sql.schema.evaluation import training_pairs, trainings
from domain.errors import Conflict, NotFound
from domain.evaluation.preferences import Pair
from domain.evaluation.reward_training import Training
from domain.submission.submission import Outcome

_NEWEST_FIRST = select(trainings).order_by(trainings.c.version.desc())


class Rankers:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, pairs: Sequence[Pair], base: str, actor: str) -> Training:
        """The pairs are kept until the training completes, so that it resumes on the same data."""
        with self._database.write("trainings") as db:
            if busy := db.scalar(select(trainings.c.version).where(is_open(trainings))):
                raise Conflict(f"Training {busy} is in progress.", "Wait for it, or --resume it.")
            version = (db.scalar(select(func.max(trainings.c.version))) or 0) + 1
            new = Training(
                version=version, timestamp=now(), actor=actor, base=base, outcome=Outcome.QUEUED
            )
            db.execute(trainings.insert().values(**new.model_dump(), due=new.timestamp))
            db.execute(
                training_pairs.insert().values(version=version, pairs=to_jsonable_python(pairs))
            )
        return new

    def all(self) -> list[Training]:
        with self._database.read() as db:
            return [Training.model_validate(row) for row in db.execute(_NEWEST_FIRST).mappings()]

    def get(self, version: int) -> Training:
        if found := next((each for each in self.all() if each.version == version), None):
            return found
        raise NotFound(f"There is no training {version}.", "`paddock rankers` lists them.")

    def promoted(self) -> Training | None:
        return next((each for each in self.all() if each.promoted), None)

    def pairs(self, version: int) -> list[Pair]:
        with self._database.read() as db:
            stored = db.scalar(select(training_pairs.c.pairs).filter_by(version=version))
        return [Pair(**fields) for fields in stored or ()]

    def drop_pairs(self, version: int) -> None:
        with self._database.write() as db:
            db.execute(training_pairs.delete().filter_by(version=version))

    def update(self, version: int, **changes: Any) -> None:
        with self._database.write() as db:
            db.execute(
                trainings.update().filter_by(version=version).values(to_jsonable_python(changes))
            )

    def roll_back(self) -> Training:
        """Demote the default ranker, and return it."""
        with self._database.write("trainings") as db:
            row = db.execute(_NEWEST_FIRST.where(trainings.c.promoted)).mappings().first()
            if row is None:
                raise Conflict("No trained ranker is the default, so there is none to roll back.")
            db.execute(trainings.update().filter_by(version=row["version"]).values(promoted=False))
        return Training.model_validate({**row, "promoted": False})
