"""A flow's work for one submission: its log, its progress, and whether it is still wanted."""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from uuid import uuid4

from blocks import progress
from domain.deployment.gpu_slots import SlotRequest
from domain.deployment.resources import LOCAL_GPU_CLASS
from domain.errors import Cancelled, Unavailable, explain
from domain.submission.lifecycle import Status
from domain.submission.submission import Outcome, Submission
from services.context import Context
from services.serving import replicas

REPORT_SECONDS = 0.5

_current: ContextVar["Job"] = ContextVar("job")


def current() -> "Job":
    return _current.get()


def throttled(report: Callable[[str], None]) -> Callable[[str], None]:
    """Makes a report cheap to call often."""
    last = 0.0

    def sometimes(detail: str) -> None:
        nonlocal last
        progress.mark()
        if time.monotonic() - last >= REPORT_SECONDS:
            last = time.monotonic()
            report(detail)
            last = time.monotonic()

    return sometimes


def slot_of_run(run_id: str, flow: str, gpu_class: str, memory: float = 0) -> SlotRequest:
    return SlotRequest(
        name=f"run-{run_id}", gpu_class=gpu_class, purpose=f"a {flow} run", memory=memory
    )


class Job:
    """Work is cancelled through the ledger: it stops at its next report once nobody wants it."""

    def __init__(
        self,
        context: Context,
        submission: Submission,
        flow: str,
        run_id: str,
        echo: logging.Logger | logging.LoggerAdapter[logging.Logger],
        pool: str | None = None,
    ) -> None:
        self.context, self.ledger, self.settings = context, context.ledger, context.settings
        self.submission, self.flow, self.pool = submission, submission.run_name(flow, pool), pool
        self._run_id, self._echo = run_id, echo
        self._audience: Callable[[], list[str]] = self._own_submission
        self._visit: str | None = None
        self.report = throttled(self._report)
        self.also_report: Callable[[str], None] = lambda _: None

    def begin(self) -> None:
        self.ledger.runs.begin_run(self.submission.id, self.flow, self._run_id)

    def requeue(self) -> None:
        """Go back into the ledger's queue. The run must then end."""
        runs, name = self.ledger.runs, self.submission.id
        run = runs.get(name, self.flow)
        if run and run.outcome is Outcome.RUNNING:
            runs.requeue(name, run, self._run_id, datetime.now(UTC), run.restarts)

    def never_cancel(self) -> None:
        self._audience = lambda: [self.submission.id]

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextmanager
    def serving(self, key: str, status: Status | None = None) -> Iterator[None]:
        """Work for all who claim `key`: they all get the log, and any one keeps it going."""
        self._audience = lambda: self.ledger.claims.claimants(key, status)
        try:
            yield
        finally:
            self._audience = self._own_submission

    def audience(self) -> list[str]:
        """The submissions that want this work. Raises if there are none."""
        if wanting := self._audience():
            return wanting
        raise Cancelled("The work is no longer wanted.")

    def log(self, entry: str, level: str = "INFO") -> None:
        progress.mark()
        self._echo.log(logging.getLevelNamesMapping()[level], "%s", entry)
        self.ledger.logs.write(self._audience() or [self.submission.id], level, entry)

    def _report(self, detail: str) -> None:
        """Show progress, and stop if the work is no longer wanted."""
        self.audience()
        self.also_report(detail)
        if self._visit:
            self.ledger.runs.update_stage(self._visit, detail=detail)

    def lock(self, name: str, purpose: str) -> AbstractContextManager[None]:
        """Hold a lock in the ledger, saying in the log what it had to wait for."""
        return self.ledger.locks.hold(name, purpose, self._waiting())

    def slot(self, want: SlotRequest, spare: Collection[str] = ()) -> AbstractContextManager[int]:
        """Take it after the heavy turn, never before: its holder may be waiting for a slot."""
        return replicas.slot(self.context, want, self._waiting(), spare)

    def own_slot(self, key: str, memory: float) -> AbstractContextManager[int]:
        """In a work pool, it is the one that the run's escort has taken."""
        if self.pool:
            return self.slot(slot_of_run(self._run_id, self.flow, self.pool))
        purpose = f"a {self.flow} run"
        return self.slot(
            SlotRequest(name=key, gpu_class=LOCAL_GPU_CLASS, purpose=purpose, memory=memory)
        )

    def heavy_turn(self) -> AbstractContextManager[None]:
        return replicas.heavy_turn(self.context, self.flow, self._waiting())

    @contextmanager
    def stage(self, name: str, always: bool = False) -> Iterator[None]:
        """Time a stage and record how it ended. With `always`, it runs even when unwanted."""
        runs = self.ledger.runs
        audience = (self._audience() or [self.submission.id]) if always else self.audience()
        self._visit = visit = f"{self._run_id}/{uuid4().hex}"
        runs.begin_stage(audience, visit, self.flow, name)
        began = time.monotonic()

        def end(outcome: Outcome, level: str = "INFO", note: str = "") -> None:
            seconds = time.monotonic() - began
            runs.update_stage(visit, outcome=outcome, seconds=seconds, detail="")
            self._visit = None
            self.log(f"{self.flow}: {name} {outcome} in {seconds:.1f} s{note}", level)

        try:
            yield
        except Exception as raised:
            # A teardown pulls things away from under a stage. That is not the stage's failure.
            if isinstance(raised, Cancelled) or not self._audience():
                end(Outcome.CANCELLED)
                if isinstance(raised, Cancelled):
                    raise
                raise Cancelled("The work is no longer wanted.") from None
            error = explain(raised)
            error.stage = error.stage or name
            if error is not raised:
                self._echo.exception("The cause of the failure, for the operator:")
            passing = isinstance(error, Unavailable)
            end(Outcome.FAILED, "WARNING", f": {error.cause}" if passing else "")
            raise error from None
        end(Outcome.COMPLETED)

    def _waiting(self) -> Callable[[str], None]:
        told: set[str] = set()

        def waiting(ahead: str) -> None:
            self.report(f"waiting for {ahead}")
            if ahead not in told:
                told.add(ahead)
                self.log(f"{self.flow}: waiting for {ahead}")

        return waiting

    def _own_submission(self) -> list[str]:
        now = self.ledger.submissions.get(self.submission.id)
        unchanged = (now.status, now.attempt) == (self.submission.status, self.submission.attempt)
        return [now.id] if unchanged else []
