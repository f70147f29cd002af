"""What a stage can use while its flow runs: the context, the log, progress, locks and slots."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from uuid import uuid4

from blocks import progress
from blocks.downloads import Report
from blocks.ledger import Ledger
from blocks.settings import Settings
from domain.deployment.gpu_slots import SlotRequest
from domain.deployment.resources import LOCAL_GPU_CLASS
from domain.errors import Cancelled, Unavailable, explain
from domain.submission.lifecycle import Status
from domain.submission.submission import Outcome, Submission
from services.context import Context
from services.runs import slots

REPORT_SECONDS = 0.5
UNWANTED = "No submission needs this work any more."

_current: ContextVar["ActiveRun"] = ContextVar("run")


def current() -> "ActiveRun":
    """The run of the calling flow or stage."""
    return _current.get()


@dataclass(frozen=True)
class ActiveRun:
    """Immutable: each stage has its own copy, so stages can run side by side.

    Cancellation is read from the ledger. A stage raises `Cancelled` at its next
    progress report once no submission needs its work.
    """

    context: Context
    flow: str
    id: str  # in Prefect
    logger: logging.Logger | logging.LoggerAdapter[logging.Logger]
    pool: str | None = None  # on a cluster
    on_progress: Report = lambda _: None
    aborted: threading.Event = field(default_factory=threading.Event)  # A parallel stage failed.
    interrupt: Callable[[], None] = lambda: None  # Called at each check, and may raise.
    _submission: Submission | None = None
    _find_requesters: Callable[[], list[str]] = list
    _stage_id: str | None = None

    @property
    def ledger(self) -> Ledger:
        return self.context.ledger

    @property
    def settings(self) -> Settings:
        return self.context.settings

    @property
    def submission(self) -> Submission:
        """The submission that the run is for, as it was when the run began."""
        assert self._submission, f"{self.flow} does not run for a submission"
        return self._submission

    def for_submission(self, submission: Submission) -> "ActiveRun":
        """A copy that logs to the submission, and is cancelled when its status changes."""

        def unless_changed() -> list[str]:
            now = self.ledger.submissions.get(submission.id)
            unchanged = (now.status, now.attempt) == (submission.status, submission.attempt)
            return [submission.id] if unchanged else []

        return replace(self, _submission=submission, _find_requesters=unless_changed)

    def for_claimants(self, key: str, status: Status) -> "ActiveRun":
        """A copy that logs to all claimants of `key`, and is cancelled when none is left."""
        return replace(self, _find_requesters=lambda: self.ledger.claims.claimants(key, status))

    def uncancellable(self) -> "ActiveRun":
        return replace(self, _find_requesters=lambda: [self.submission.id])

    @contextmanager
    def active(self) -> Iterator["ActiveRun"]:
        """Make this the `current()` run inside the block, including for submitted stages."""
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def requesters(self) -> list[str]:
        """The ids of the submissions that need this work. Raises `Cancelled` if none is left."""
        requesters = self._find_requesters()
        if self.aborted.is_set() or (self._submission and not requesters):
            raise Cancelled(UNWANTED)
        return requesters

    def check_cancelled(self, _detail: str = "") -> None:
        self.requesters()
        self.interrupt()

    def log(self, entry: str, level: str = "INFO") -> None:
        progress.mark()
        self.logger.log(logging.getLevelNamesMapping()[level], "%s", entry)
        if readers := self._log_readers():
            self.ledger.logs.write(readers, level, entry)

    @cached_property
    def report(self) -> Report:
        """Show progress and check for cancellation. It is throttled, so call it often."""
        last = 0.0

        def report(detail: str) -> None:
            nonlocal last
            progress.mark()
            if time.monotonic() - last < REPORT_SECONDS:
                return
            last = time.monotonic()  # Other threads skip their reports meanwhile.
            self.check_cancelled()
            self.on_progress(detail)
            if self._stage_id:
                self.ledger.runs.update_stage(self._stage_id, detail=detail)
            last = time.monotonic()

        return report

    def lock(self, name: str, purpose: str) -> AbstractContextManager[None]:
        return self.ledger.locks.hold(name, purpose, self._on_wait())

    def machine_lock(self) -> AbstractContextManager[None]:
        return slots.hold_machine(self.context, self.flow, self._on_wait())

    def slot(
        self, request: SlotRequest, keep_awake: Collection[str] = ()
    ) -> AbstractContextManager[int]:
        return slots.hold_slot(self.context, request, self._on_wait(), keep_awake)

    def own_slot(self, name: str, memory: float) -> AbstractContextManager[int]:
        """A slot for the run's own GPU work. On a cluster, the job monitor has taken it already."""
        if self.pool:
            return self.slot(slots.slot_of_run(self.id, self.flow, self.pool))
        purpose = f"a {self.flow} run"
        return self.slot(
            SlotRequest(name=name, gpu_class=LOCAL_GPU_CLASS, purpose=purpose, memory=memory)
        )

    @contextmanager
    def stage(self, name: str, always: bool = False) -> Iterator[None]:
        """Time a stage and record its outcome. With `always`, it runs in a cancelled run too."""
        readers = self._log_readers() if always else self.requesters()
        stage_id = f"{self.id}/{uuid4().hex}" if readers else None
        if stage_id:
            self.ledger.runs.begin_stage(readers, stage_id, self.flow, name)
        began = time.monotonic()

        def end(outcome: Outcome, level: str = "INFO", note: str = "") -> None:
            seconds = time.monotonic() - began
            if stage_id:
                self.ledger.runs.update_stage(stage_id, outcome=outcome, seconds=seconds, detail="")
            self.log(f"{self.flow}: {name} {outcome} in {seconds:.1f} s{note}", level)

        try:
            with replace(self, _stage_id=stage_id).active():
                yield
        except Cancelled:
            end(Outcome.CANCELLED)
            raise
        except Exception as raised:
            if self._submission and not always and not self._find_requesters():
                # A teardown removed what the stage was using, which is not the stage's failure.
                end(Outcome.CANCELLED)
                raise Cancelled(UNWANTED) from None
            error = explain(raised)
            error.stage = error.stage or name
            if error is not raised:
                self.logger.exception("Unexpected error:")
            note = f": {error.cause}" if isinstance(error, Unavailable) else ""
            end(Outcome.FAILED, "WARNING", note)
            raise error from None
        end(Outcome.COMPLETED)

    def _log_readers(self) -> list[str]:
        if self._submission is None:
            return []
        return self._find_requesters() or [self._submission.id]

    def _on_wait(self) -> Report:
        """A callback that reports a wait, and logs each new reason once."""
        logged: set[str] = set()

        def on_wait(reason: str) -> None:
            self.report(f"waiting for {reason}")
            if reason not in logged:
                logged.add(reason)
                self.log(f"{self.flow}: waiting for {reason}")

        return on_wait
