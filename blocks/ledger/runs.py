"""Each submission's flow runs, and their stages."""

from collections.abc import Collection
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, select, true

from blocks.ledger.sql.database import SUBMISSIONS, Database, now
from blocks.ledger.sql.schema import runs, stages
from domain.submission.lifecycle import Failure
from domain.submission.submission import Outcome, Run, Stage

_OPEN = runs.c.outcome.in_((Outcome.QUEUED, Outcome.RUNNING))


class Runs:
    def __init__(self, database: Database) -> None:
        self._database = database

    def queue_run(self, submission_id: str, flow: str, after_running: bool = False) -> None:
        """A run that is queued already serves. So does a running one, unless `after_running`."""
        serving = runs.c.outcome == Outcome.QUEUED if after_running else _OPEN
        found = select(runs).filter_by(submission_id=submission_id, flow=flow).where(serving)
        with self._database.write(SUBMISSIONS) as db:
            if not db.execute(found).first():
                queue_run(db, submission_id, flow)

    def begin_run(self, submission_id: str, flow: str, prefect_run_id: str) -> None:
        with self._database.write(SUBMISSIONS) as db:
            owed = select(runs.c.restarts).filter_by(submission_id=submission_id, flow=flow)
            begun = {
                "prefect_run_id": prefect_run_id,
                "restarts": db.scalar(owed.where(_OPEN)) or 0,
            }
            _set_run(db, submission_id, flow, outcome=Outcome.RUNNING, **begun)

    def end_run(self, prefect_run_id: str, outcome: Outcome, failure: Failure | None) -> None:
        """Has no effect if the flow was queued again meanwhile: that run is still owed."""
        ending = {"outcome": outcome, "failure": failure.model_dump() if failure else None}
        with self._database.write(SUBMISSIONS) as db:
            this = runs.update().filter_by(prefect_run_id=prefect_run_id, outcome=Outcome.RUNNING)
            db.execute(this.values(ending))
            _close_stages(db, stages.c.visit.startswith(prefect_run_id), outcome)

    def of(self, submission_id: str) -> list[Run]:
        query = select(runs).filter_by(submission_id=submission_id).order_by(runs.c.flow)
        with self._database.read() as db:
            return [Run.model_validate(row) for row in db.execute(query).mappings()]

    def get(self, submission_id: str, flow: str) -> Run | None:
        return next((run for run in self.of(submission_id) if run.flow == flow), None)

    def open_runs(self) -> list[tuple[str, Run]]:
        """Those that are queued or running, each with its submission's id."""
        with self._database.read() as db:
            rows = db.execute(select(runs).where(_OPEN)).mappings()
            return [(row["submission_id"], Run.model_validate(row)) for row in rows]

    def drop_run(self, submission_id: str, flow: str) -> None:
        """A queued run turned out to have nothing to do."""
        queued = {"submission_id": submission_id, "flow": flow, "outcome": Outcome.QUEUED}
        with self._database.write(SUBMISSIONS) as db:
            db.execute(runs.update().filter_by(**queued).values(outcome=Outcome.CANCELLED))

    def requeue(
        self, submission_id: str, run: Run, prefect_run_id: str, due: datetime, restarts: int
    ) -> bool:
        """Queue a run again after an interruption, if it is still as the caller saw it."""
        seen = run.model_dump(include={"flow", "outcome", "prefect_run_id", "restarts"})
        again = runs.update().filter_by(submission_id=submission_id, **seen)
        changes = {"prefect_run_id": prefect_run_id, "restarts": restarts, "due": due}
        with self._database.write(SUBMISSIONS) as db:
            _close_stages(db, stages.c.visit.startswith(prefect_run_id), Outcome.CANCELLED)
            return bool(db.execute(again.values(outcome=Outcome.QUEUED, **changes)).rowcount)

    def requeue_interrupted(self) -> None:
        """For a start, when nothing runs. A stop does not count against a run."""
        quantize = runs.update().where(_OPEN, runs.c.flow == "quantize")  # `deploy` starts it.
        with self._database.write(SUBMISSIONS) as db:
            _close_stages(db, true(), Outcome.CANCELLED)
            db.execute(quantize.values(outcome=Outcome.CANCELLED))
            db.execute(runs.update().where(_OPEN).values(outcome=Outcome.QUEUED, due=now()))

    def close_stages(self, prefect_run_id: str) -> None:
        with self._database.write(SUBMISSIONS) as db:
            _close_stages(db, stages.c.visit.startswith(prefect_run_id), Outcome.CANCELLED)

    def begin_stage(
        self, submission_ids: Collection[str], visit: str, flow: str, name: str
    ) -> None:
        """`visit` starts with the id of the Prefect run that the stage belongs to."""
        stage = Stage(flow=flow, name=name, outcome=Outcome.RUNNING, started=now()).model_dump()
        with self._database.write() as db:
            for submission_id in submission_ids:
                db.execute(
                    stages.insert().values(submission_id=submission_id, visit=visit, **stage)
                )

    def update_stage(self, visit: str, **changes: Any) -> None:
        with self._database.write() as db:
            db.execute(stages.update().filter_by(visit=visit).values(changes))

    def stages(self, submission_id: str) -> list[Stage]:
        query = select(stages).filter_by(submission_id=submission_id).order_by(stages.c.id)
        with self._database.read() as db:
            return [Stage.model_validate(row) for row in db.execute(query).mappings()]


def queue_run(db: Connection, submission_id: str, flow: str) -> None:
    _set_run(db, submission_id, flow, outcome=Outcome.QUEUED, due=now())


def _set_run(db: Connection, submission_id: str, flow: str, **fields: Any) -> None:
    run = {"submission_id": submission_id, "flow": flow}
    db.execute(runs.delete().filter_by(**run))
    db.execute(runs.insert().values(**run, **fields))


def _close_stages(db: Connection, which: Any, outcome: Outcome) -> None:
    still_running = stages.update().filter_by(outcome=Outcome.RUNNING).where(which)
    db.execute(still_running.values(outcome=outcome, detail=""))
