"""The state of flow runs, and the stages that they record for submissions."""

from collections.abc import Collection
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, Update, case, select, true

from blocks.ledger.sql.database import SUBMISSIONS, Database, now
from blocks.ledger.sql.schema.evaluation import judgings, trainings
from blocks.ledger.sql.schema.submissions import runs, stages
from domain.submission.lifecycle import Failure
from domain.submission.submission import Outcome, Run, Stage


class RunState:
    """The latest run for one subject: a submission's flow, a judging or a training.

    Their tables share the columns of `Run`. Every change but `begin` is a compare-and-set.
    """

    def __init__(self, database: Database, table: Table, flow: str, key: dict[str, object]) -> None:
        self._database = database
        self._table = table
        self._flow = flow
        self._key = key

    def get(self) -> Run | None:
        with self._database.read() as db:
            row = db.execute(select(self._table).filter_by(**self._key)).mappings().first()
        return Run.model_validate({**row, "flow": self._flow}) if row else None

    def queue(self, after_running: bool = False) -> None:
        """Queue a run, unless one is queued or, without `after_running`, running."""
        table = self._table
        exists = table.c.outcome == Outcome.QUEUED if after_running else is_open(table)
        with self._database.write(SUBMISSIONS) as db:
            if not db.execute(select(table).filter_by(**self._key).where(exists)).first():
                self._upsert(db, **_queued())

    def begin(self, prefect_run_id: str) -> None:
        """Mark the run as running. Reset its restart count, unless it was queued or running."""
        table = self._table
        with self._database.write(SUBMISSIONS) as db:
            db.execute(
                self._update.values(restarts=case((is_open(table), table.c.restarts), else_=0))
            )
            self._upsert(
                db, outcome=Outcome.RUNNING, prefect_run_id=prefect_run_id, failure=None, due=None
            )

    def end(self, prefect_run_id: str, outcome: Outcome, failure: Failure | None = None) -> None:
        """Does nothing if the flow was queued again meanwhile: that run has yet to happen."""
        changes: dict[str, object] = {"outcome": outcome}
        changes["failure"] = failure.model_dump() if failure else None
        if "detail" in self._table.c:
            changes["detail"] = ""
        this_run = self._update.filter_by(prefect_run_id=prefect_run_id, outcome=Outcome.RUNNING)
        with self._database.write(SUBMISSIONS) as db:
            db.execute(this_run.values(changes))
            _close_stages(db, stages.c.visit.startswith(prefect_run_id), outcome)

    def cancel_queued(self) -> None:
        """Cancel the queued run, which has nothing to do."""
        queued = self._update.filter_by(outcome=Outcome.QUEUED)
        with self._database.write(SUBMISSIONS) as db:
            db.execute(queued.values(outcome=Outcome.CANCELLED))

    def requeue(self, seen: Run, prefect_run_id: str, due: datetime, restarts: int) -> bool:
        """Queue an interrupted run again. Returns False if it has changed since `seen`."""
        unchanged = seen.model_dump(include={"outcome", "prefect_run_id", "restarts"})
        requeue = self._update.filter_by(**unchanged).values(
            outcome=Outcome.QUEUED, prefect_run_id=prefect_run_id, restarts=restarts, due=due
        )
        with self._database.write(SUBMISSIONS) as db:
            _close_stages(db, stages.c.visit.startswith(prefect_run_id), Outcome.CANCELLED)
            return bool(db.execute(requeue).rowcount)

    @property
    def _update(self) -> Update:
        return self._table.update().filter_by(**self._key)

    def _upsert(self, db: Connection, **values: object) -> None:
        if not db.execute(self._update.values(values)).rowcount:
            db.execute(self._table.insert().values(self._key | values))


class Runs:
    def __init__(self, database: Database) -> None:
        self._database = database

    def of_submission(self, submission_id: str, flow: str) -> RunState:
        return RunState(self._database, runs, flow, {"submission_id": submission_id, "flow": flow})

    def of_judging(self, judging_id: str) -> RunState:
        return RunState(self._database, judgings, "judge", {"id": judging_id})

    def of_training(self, version: int) -> RunState:
        return RunState(self._database, trainings, "train-reward", {"version": version})

    def latest(self, submission_id: str) -> list[Run]:
        """The submission's latest run of each flow."""
        query = select(runs).filter_by(submission_id=submission_id).order_by(runs.c.flow)
        with self._database.read() as db:
            return [Run.model_validate(row) for row in db.execute(query).mappings()]

    def open_runs(self) -> list[tuple[str, Run]]:
        """The submissions' queued and running runs, each with its submission's id."""
        with self._database.read() as db:
            rows = db.execute(select(runs).where(is_open(runs))).mappings()
            return [(row["submission_id"], Run.model_validate(row)) for row in rows]

    def requeue_interrupted(self) -> None:
        """Requeue unfinished runs at start-up. This does not count towards the restart limit."""
        quantize = runs.update().where(is_open(runs), runs.c.flow == "quantize")
        with self._database.write(SUBMISSIONS) as db:
            _close_stages(db, true(), Outcome.CANCELLED)
            db.execute(quantize.values(outcome=Outcome.CANCELLED))  # `deploy` starts it again.
            for table in (runs, judgings, trainings):
                interrupted = table.update().where(is_open(table))
                db.execute(interrupted.values(outcome=Outcome.QUEUED, due=now()))

    def close_stages(self, prefect_run_id: str) -> None:
        with self._database.write(SUBMISSIONS) as db:
            _close_stages(db, stages.c.visit.startswith(prefect_run_id), Outcome.CANCELLED)

    def begin_stage(
        self, submission_ids: Collection[str], stage_id: str, flow: str, name: str
    ) -> None:
        """`stage_id` must start with the id of the stage's Prefect run."""
        stage = Stage(flow=flow, name=name, outcome=Outcome.RUNNING, started=now()).model_dump()
        with self._database.write() as db:
            for submission_id in submission_ids:
                db.execute(
                    stages.insert().values(submission_id=submission_id, visit=stage_id, **stage)
                )

    def update_stage(self, stage_id: str, **changes: Any) -> None:
        with self._database.write() as db:
            db.execute(stages.update().filter_by(visit=stage_id).values(changes))

    def stages(self, submission_id: str) -> list[Stage]:
        query = select(stages).filter_by(submission_id=submission_id).order_by(stages.c.id)
        with self._database.read() as db:
            return [Stage.model_validate(row) for row in db.execute(query).mappings()]


def is_open(table: Table) -> ColumnElement[bool]:
    return table.c.outcome.in_((Outcome.QUEUED, Outcome.RUNNING))


def queue_run(db: Connection, submission_id: str, flow: str) -> None:
    """Queue a run inside the caller's transaction, replacing the last one."""
    key = {"submission_id": submission_id, "flow": flow}
    db.execute(runs.delete().filter_by(**key))
    db.execute(runs.insert().values(key | _queued()))


def _queued() -> dict[str, Any]:
    cleared = {"prefect_run_id": None, "failure": None, "restarts": 0}
    return {"outcome": Outcome.QUEUED, "due": now(), **cleared}


def _close_stages(db: Connection, which: ColumnElement[bool], outcome: Outcome) -> None:
    still_running = stages.update().filter_by(outcome=Outcome.RUNNING).where(which)
    db.execute(still_running.values(outcome=outcome, detail=""))
