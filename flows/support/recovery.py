"""What follows when a run ends badly: it starts over, or its failure is recorded."""

import os
import signal
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial

from prefect.client.schemas import State
from prefect.runtime import flow_run
from prefect.states import Failed

from domain.errors import Cancelled, Conflict, Interrupted, Outage, PaddockError
from domain.submission.lifecycle import Failure, Status
from domain.submission.submission import Outcome, Run, Submission
from services.context import Context
from services.submissions import actions

BURIED = "Buried"  # the state of a run that `reconcile` has dealt with
_PASSING = {kind.__name__: kind for kind in (Interrupted, Outage)}


def killed() -> Interrupted:
    return Interrupted(
        "Its process was stopped or killed, most often for lack of memory.",
        "Check the machine's free memory, and try again.",
    )


def silent() -> Interrupted:
    return Interrupted(
        "Its heartbeat stopped: it hung, or its process was killed.",
        "If it was only slow, raise the setting stall_timeout.",
    )


def heartbeat(context: Context) -> AbstractContextManager[None]:
    """Shows that this run lives. If it was taken for dead, as when it has hung, it dies."""
    die = partial(os.kill, os.getpid(), signal.SIGKILL)
    return context.ledger.locks.heartbeat(flow_run.id, die, context.settings.stall_timeout)


def state_of(error: PaddockError, message: str | None = None) -> State:
    passing = [name for name, kind in _PASSING.items() if isinstance(error, kind)]
    return Failed(name=next(iter(passing), "Failed"), message=message or str(error))


def cause_of(state: State) -> PaddockError:
    """Of a run that ended without a word in the ledger."""
    if state.is_failed():
        return _PASSING.get(str(state.name), PaddockError)(str(state.message))
    return killed() if state.is_crashed() else PaddockError("It was cancelled in Prefect.")


def settle(
    context: Context, submission: Submission, flow: str, run_id: str, error: PaddockError
) -> None:
    """Act on a run's end, once, however many tell of it."""
    runs, delays = context.ledger.runs, context.settings.restart_delays
    run = runs.get(submission.id, flow)
    if run is None or not _stands_for(run, run_id):
        runs.close_stages(run_id)
        return
    failure = Failure.of(error, flow)
    counts = isinstance(error, Interrupted)
    again = isinstance(error, Outage) or (counts and run.restarts < len(delays))
    if again and flow != "quantize":  # That one is started by the `deploy` runs that await it.
        delay = delays[run.restarts if counts else len(delays) // 2]
        due = datetime.now(UTC) + timedelta(seconds=delay)
        if runs.requeue(submission.id, run, run_id, due, run.restarts + counts):
            entry = f"{failure.stage} was interrupted: {error.cause} {flow} resumes in {delay:g} s."
            context.ledger.logs.write([submission.id], "WARNING", entry)
            actions.start_queued(context, submission, [flow])
        return

    runs.begin_run(submission.id, flow, run_id)
    if again:
        runs.end_run(run_id, Outcome.CANCELLED, None)
        return
    if flow == "deploy":
        _mark_failed(context, submission, failure)
    else:
        context.ledger.logs.write([submission.id], "ERROR", str(failure))
    runs.end_run(run_id, Outcome.FAILED, failure)


def _stands_for(run: Run, run_id: str) -> bool:
    """A queued run stands for one that died before it began, but not for the one it replaces."""
    if run.outcome is Outcome.QUEUED:
        return run.prefect_run_id != run_id
    return run.outcome is Outcome.RUNNING and run.prefect_run_id == run_id


def _mark_failed(context: Context, submission: Submission, failure: Failure) -> None:
    with suppress(Conflict, Cancelled):  # It was torn down first.
        failed = context.ledger.submissions.transition(
            submission.id,
            Status.FAILED,
            "deploy",
            str(failure),
            attempt=submission.attempt,
            failure=failure,
        )
        actions.start_due(context, failed)
