"""What a flow run works on: a submission, a judging or a training.

The ledger keeps each subject's latest run, so all three are queued, restarted and failed alike.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from typing import Any, ClassVar, Self
from uuid import UUID

from blocks.ledger.runs import RunState
from domain.errors import Cancelled, Conflict, PaddockError
from domain.evaluation.judging import Judging
from domain.evaluation.reward_training import Training
from domain.submission.lifecycle import Failure, Status
from domain.submission.submission import Outcome, Run, Submission
from services.context import Context
from services.runs import dispatch
from services.runs.deployments import needs_gpu
from services.runs.dispatch import RunRequest
from services.runs.run import ActiveRun


@dataclass(frozen=True)
class Subject(ABC):
    context: Context
    flow: str  # as the ledger names it: a profile on another GPU class is `profile@a6000`
    parameter: ClassVar[str]  # the flow parameter that names the subject

    @classmethod
    @abstractmethod
    def load(cls, context: Context, flow: str, key: Any, pool: str | None = None) -> Self:
        """Read the subject that the flow parameter's value `key` names."""

    @classmethod
    def real_key(cls, context: Context, key: Any) -> Any:
        """The key itself, or what it stands for if it is an alias."""
        return key

    @classmethod
    def lock_name(cls, flow: str, key: Any, pool: str | None) -> str:
        """Runs with the same lock take turns."""
        return flow

    @classmethod
    def label_of(cls, key: object) -> str:
        """The tag of its runs in Prefect."""
        return str(key)

    @property
    def label(self) -> str:
        return self.label_of(self.key)

    @property
    @abstractmethod
    def key(self) -> str | int: ...

    @property
    @abstractmethod
    def status(self) -> StrEnum: ...

    @property
    @abstractmethod
    def state(self) -> RunState: ...

    @property
    @abstractmethod
    def request(self) -> RunRequest: ...

    @abstractmethod
    def log(self, entry: str, level: str = "INFO") -> None:
        """Tell the user who waits for the subject."""

    def attach(self, run: ActiveRun) -> ActiveRun:
        """A copy of `run` that reports to this subject."""
        return replace(run, on_progress=self.log)

    def on_failure(self, failure: Failure) -> None:
        """Called before a run is marked as permanently failed."""
        self.log(str(failure), "ERROR")

    def start(self, queued: Run, as_subflow: bool = False) -> UUID:
        """Start a queued run in Prefect. Every call for the same `queued` gets the same run."""
        key = f"{self.label}/{self.flow}/{queued.due}"
        return dispatch.start(self.request, key, queued.due, as_subflow)

    def start_if_queued(self, as_subflow: bool = False) -> None:
        def start() -> None:
            run = self.state.get()
            if run and run.outcome is Outcome.QUEUED:
                self.start(run, as_subflow)

        self.call_prefect(start)

    def call_prefect(self, call: Callable[[], object]) -> None:
        def on_error(error: PaddockError) -> None:
            self.log(f"{error} The work is queued, and starts when Prefect accepts it.", "WARNING")

        dispatch.in_background(call, on_error)


@dataclass(frozen=True)
class SubmissionSubject(Subject):
    submission: Submission
    parameter = "submission_id"

    @classmethod
    def load(cls, context: Context, flow: str, key: str, pool: str | None = None) -> Self:
        submission = context.ledger.submissions.get(key)
        return cls(context, submission.run_name(flow, pool), submission)

    @classmethod
    def real_key(cls, context: Context, key: str) -> str:
        return context.ledger.aliases.resolve(key)

    @classmethod
    def lock_name(cls, flow: str, key: str, pool: str | None) -> str:
        return f"{flow}:{pool}:{key}"

    @property
    def key(self) -> str:
        return self.submission.id

    @property
    def status(self) -> Status:
        return self.submission.status

    @property
    def state(self) -> RunState:
        return self.context.ledger.runs.of_submission(self.submission.id, self.flow)

    @property
    def request(self) -> RunRequest:
        flow, _, gpu_class = self.flow.partition("@")
        if needs_gpu(flow) and not gpu_class and not self.submission.is_endpoint:
            gpu_class = self.submission.single.plan.gpu_class
        parameters: dict[str, object] = {self.parameter: self.key}
        if flow == "teardown":  # The status has been changed already, and may have changed again.
            parameters["only_leftovers"] = True
        return RunRequest(flow, self.label, parameters, gpu_class)

    def log(self, entry: str, level: str = "INFO") -> None:
        self.context.ledger.logs.write([self.submission.id], level, entry)

    def attach(self, run: ActiveRun) -> ActiveRun:
        return replace(run, flow=self.flow).for_submission(self.submission)

    def on_failure(self, failure: Failure) -> None:
        if self.flow != "deploy":
            super().on_failure(failure)
            return
        with suppress(Conflict, Cancelled):  # It was torn down first.
            failed = self.context.ledger.submissions.transition(
                self.submission.id,
                Status.FAILED,
                "deploy",
                str(failure),
                attempt=self.submission.attempt,
                failure=failure,
            )
            start_due_flows(self.context, failed)


@dataclass(frozen=True)
class JudgingSubject(Subject):
    judging: Judging
    parameter = "judging_id"

    @classmethod
    def load(cls, context: Context, flow: str, key: str, pool: str | None = None) -> Self:
        return cls(context, flow, context.ledger.judge_runs.get(key))

    @property
    def key(self) -> str:
        return self.judging.id

    @property
    def status(self) -> Outcome:
        return self.judging.outcome

    @property
    def state(self) -> RunState:
        return self.context.ledger.runs.of_judging(self.judging.id)

    @property
    def request(self) -> RunRequest:
        return RunRequest(self.flow, self.label, {self.parameter: self.key})

    def log(self, entry: str, level: str = "INFO") -> None:
        self.context.ledger.judge_runs.update(self.judging.id, detail=entry)


@dataclass(frozen=True)
class TrainingSubject(Subject):
    training: Training
    parameter = "version"

    @classmethod
    def load(cls, context: Context, flow: str, key: int, pool: str | None = None) -> Self:
        return cls(context, flow, context.ledger.rankers.get(key))

    @classmethod
    def label_of(cls, key: object) -> str:
        return f"v{key}"

    @property
    def key(self) -> int:
        return self.training.version

    @property
    def status(self) -> Outcome:
        return self.training.outcome

    @property
    def state(self) -> RunState:
        return self.context.ledger.runs.of_training(self.training.version)

    @property
    def request(self) -> RunRequest:
        first_gpu_class = next(iter(self.context.slots))
        return RunRequest(self.flow, self.label, {self.parameter: self.key}, first_gpu_class)

    def log(self, entry: str, level: str = "INFO") -> None:
        self.context.ledger.rankers.update(self.training.version, detail=entry)


def open_runs(context: Context) -> list[tuple[Run, Callable[[], Subject]]]:
    """Every queued or running run in the ledger, with a function that reads its subject."""
    ledger = context.ledger

    def read_submission(submission_id: str, flow: str) -> Subject:
        return SubmissionSubject(context, flow, ledger.submissions.get(submission_id))

    found: list[tuple[Run | None, Callable[[], Subject]]] = []
    for submission_id, run in ledger.runs.open_runs():
        found.append((run, partial(read_submission, submission_id, run.flow)))
    for judging_id in ledger.judge_runs.unfinished():
        read_judging = partial(JudgingSubject.load, context, "judge", judging_id)
        found.append((ledger.runs.of_judging(judging_id).get(), read_judging))
    for training in ledger.rankers.all():
        if training.outcome.open:
            read_training = partial(TrainingSubject.load, context, "train-reward", training.version)
            found.append((ledger.runs.of_training(training.version).get(), read_training))
    return [(run, read) for run, read in found if run and run.outcome.open]


def start_due_flows(context: Context, submission: Submission, as_subflows: bool = False) -> None:
    """Start the flows that the submission's last change of status has queued."""
    for flow in submission.due_flows:
        SubmissionSubject(context, flow, submission).start_if_queued(as_subflows)


def queue_and_start(
    context: Context, submission: Submission, flows: Iterable[str], after_running: bool = False
) -> None:
    """Start each flow, unless it is queued or running. `after_running` ignores running ones."""
    for flow in flows:
        subject = SubmissionSubject(context, flow, submission)
        subject.state.queue(after_running)
        subject.start_if_queued()
