"""Decides whether a failed or crashed run is restarted, or fails permanently."""

import os
import signal
from contextlib import AbstractContextManager
from datetime import UTC, datetime, timedelta

from prefect.client.schemas import State
from prefect.states import Failed

from domain.errors import Interrupted, Outage, PaddockError
from domain.submission.lifecycle import Failure
from domain.submission.submission import Outcome, Run
from services.runs.run import ActiveRun
from services.runs.subjects import Subject

DEAD = "Buried"  # the name of the Prefect state that `reconcile` gives a dead run
# The error's class name is stored as the Prefect state's name, in case the ledger is down.
_RESTARTABLE = {kind.__name__: kind for kind in (Interrupted, Outage)}


def killed() -> Interrupted:
    return Interrupted(
        "The run's process was stopped or killed, most likely for lack of memory.",
        "Check the machine's free memory, and try again.",
    )


def heartbeat_stopped() -> Interrupted:
    return Interrupted(
        "The run's heartbeat stopped: it hung, or its process was killed.",
        "If it was only slow, raise the setting stall_timeout.",
    )


def heartbeat(run: ActiveRun) -> AbstractContextManager[None]:
    """A run that has been declared dead kills itself, since its locks now belong to another."""
    return run.ledger.locks.heartbeat(run.id, _kill_this_process, run.settings.stall_timeout)


def failed_state(error: PaddockError, message: str | None = None) -> State:
    name = next((name for name, kind in _RESTARTABLE.items() if isinstance(error, kind)), "Failed")
    return Failed(name=name, message=message or str(error))


def cause_of(state: State) -> PaddockError:
    """Why a run ended, from its final state in Prefect."""
    if state.is_failed():
        return _RESTARTABLE.get(str(state.name), PaddockError)(str(state.message))
    return killed() if state.is_crashed() else PaddockError("The run was cancelled in Prefect.")


def restart_or_fail(subject: Subject, run_id: str, error: PaddockError) -> None:
    """The run, its crash hook and `reconcile` may all call this. Only the first call acts.

    An `Interrupted` run restarts once per entry of `restart_delays`. An `Outage` has no limit.
    """
    state = subject.state
    run = state.get()
    if run is None or not _is_latest(run, run_id):
        subject.context.ledger.runs.close_stages(run_id)
        return

    failure = Failure.of(error, subject.flow)
    delays = subject.context.settings.restart_delays
    if isinstance(error, Outage):
        delay = delays[len(delays) // 2]  # The first is too eager, and the last too slow.
        restarts = run.restarts
    elif isinstance(error, Interrupted) and run.restarts < len(delays):
        delay = delays[run.restarts]
        restarts = run.restarts + 1
    else:
        state.begin(run_id)  # It may have died while it was still queued.
        subject.on_failure(failure)
        state.end(run_id, Outcome.FAILED, failure)
        return

    if subject.flow == "quantize":  # The `deploy` runs that wait for it restart it.
        state.begin(run_id)
        state.end(run_id, Outcome.CANCELLED)
    elif state.requeue(run, run_id, datetime.now(UTC) + timedelta(seconds=delay), restarts):
        resumes = f"{subject.flow} resumes in {delay:g} s."
        subject.log(f"{failure.stage} was interrupted: {error.cause} {resumes}", "WARNING")
        subject.start_if_queued()


def _is_latest(run: Run, run_id: str) -> bool:
    """Whether the ledger's `run` is the Prefect run `run_id`.

    A queued run has no Prefect id yet, so it matches every id except its predecessor's.
    """
    if run.outcome is Outcome.QUEUED:
        return run.prefect_run_id != run_id
    return run.outcome is Outcome.RUNNING and run.prefect_run_id == run_id


def _kill_this_process() -> None:
    os.kill(os.getpid(), signal.SIGKILL)
