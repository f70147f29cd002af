"""Finds and repairs lost runs: dead ones, and queued ones that Prefect is not running."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from itertools import chain
from uuid import UUID

from prefect.client.schemas import FlowRun
from prefect.states import Crashed

from domain.deployment.resources import State
from domain.errors import PaddockError
from domain.submission.lifecycle import Status
from domain.submission.plan import Plan
from domain.submission.submission import Outcome, Run
from flows.support import recovery
from services.context import Context
from services.runs import dispatch
from services.runs.subjects import Subject, SubmissionSubject, open_runs

START_GRACE = timedelta(seconds=10)  # for an event or a request to reach Prefect
HEARTBEAT_GRACE = timedelta(seconds=120)  # for a started run to send its first heartbeat

RunsByFlow = Mapping[str, list[FlowRun]]


def find_dead(context: Context) -> list[str]:
    """The ids of the runs that are marked as running, have no heartbeat, and have not just ended.

    The order of the reads matters: a run may end between any two of them.
    """
    locks = context.ledger.locks
    begun = _running(context)
    in_prefect = {str(run.id): run for run in chain(*dispatch.unfinished().values())}
    alive = locks.live_runs()
    ended = locks.recently_ended()
    still_running = _running(context)

    # Prefect expects a heartbeat from these.
    expected = {
        run_id
        for run_id, run in in_prefect.items()
        if _needs_heartbeat(context, run, run_id in begun) and run_id not in ended
    }
    # These were running in the ledger all along, but Prefect has ended or lost them.
    only_in_ledger = (begun.keys() & still_running.keys()) - in_prefect.keys()
    return sorted((expected | only_in_ledger) - alive)


def end_dead(context: Context) -> list[str]:
    """Free the dead runs' locks, and restart or fail them. Returns their ids."""
    dead = find_dead(context)
    subjects = _running(context)
    for run_id in dead:
        context.ledger.locks.revoke(run_id)
        state = dispatch.state_of(UUID(run_id))
        cause: PaddockError
        if state and not state.is_final():
            _mark_crashed(UUID(run_id), "Its heartbeat stopped.")
            cause = recovery.heartbeat_stopped()
        elif state and state.is_failed():  # It could reach Prefect, but not the ledger.
            cause = recovery.cause_of(state)
        else:
            cause = recovery.killed()
        if run_id in subjects:
            recovery.restart_or_fail(subjects[run_id](), run_id, cause)
        else:
            context.ledger.runs.close_stages(run_id)
    return dead


def find_stalled(context: Context, grace: timedelta | None = None) -> list[tuple[Subject, Run]]:
    """The runs that are queued in the ledger but missing from Prefect."""
    overdue = datetime.now(UTC) - (START_GRACE if grace is None else grace)
    queued = [
        (load_subject(), run)
        for run, load_subject in open_runs(context)
        if _is_queued(run) and (run.due or overdue) <= overdue
    ]
    if not queued:
        return []
    active = active_runs(context)
    return [
        (subject, run)
        for subject, run in queued
        if not _is_active(subject, active)
        and subject.state.get() == run  # It may have run and ended since the first read.
        and not _is_deferred(subject, active)
    ]


def start_stalled(context: Context, grace: timedelta | None = None) -> list[str]:
    """Restart the queued runs that Prefect is not running. Returns their names."""
    names = []
    for subject, run in find_stalled(context, grace):
        subject.log(f"Restarting {subject.flow}: no run is active")
        # Try the original idempotency key first: the first request may only be slow.
        state = dispatch.state_of(subject.start(run))
        if state and state.is_final():
            dispatch.start(subject.request)
        names.append(f"{subject.flow} {subject.label}")
    return names


def active_runs(context: Context) -> RunsByFlow:
    """Prefect's unfinished runs, except those that have ended but not yet told Prefect."""
    unfinished = dispatch.unfinished()
    ended = context.ledger.locks.recently_ended()
    return {
        flow: [run for run in runs if str(run.id) not in ended] for flow, runs in unfinished.items()
    }


def resume_after_stop(context: Context) -> None:
    """Restart interrupted work. Call it at start-up on one machine, when no flow is running."""
    ledger = context.ledger
    for run in chain(*dispatch.unfinished().values()):
        if run.auto_scheduled:  # Prefect would not schedule a crashed one again.
            dispatch.delete(run.id)
        else:
            _mark_crashed(run.id, "The platform was stopped.")
    for run_id in ledger.locks.live_runs():
        ledger.locks.revoke(run_id)
    ledger.claims.rebuild_interrupted()
    ledger.runs.requeue_interrupted()
    start_stalled(context, grace=timedelta())


def _running(context: Context) -> dict[str, Callable[[], Subject]]:
    """The subjects whose run is marked as running in the ledger, by Prefect run id."""
    return {
        run.prefect_run_id: load_subject
        for run, load_subject in open_runs(context)
        if run.outcome is Outcome.RUNNING and run.prefect_run_id
    }


def _is_queued(run: Run) -> bool:
    """Before ledger format 9, a judging or a training was marked as running without a run id."""
    return run.outcome is Outcome.QUEUED or run.prefect_run_id is None


def _needs_heartbeat(context: Context, run: FlowRun, has_begun: bool) -> bool:
    """A run needs none while it is scheduled or, on a cluster, waits for its pod."""
    assert run.state
    if run.state.is_running() and has_begun:
        return True
    awaits_pod = context.on_cluster and run.state.is_pending() and run.infrastructure_pid
    overdue = datetime.now(UTC) - run.state.timestamp > HEARTBEAT_GRACE
    return overdue and not (run.state.is_scheduled() or awaits_pod)


def _is_active(subject: Subject, active: RunsByFlow) -> bool:
    runs = active.get(subject.request.flow, ())
    return any(run.parameters.get(subject.parameter) == subject.key for run in runs)


def _is_deferred(subject: Subject, active: RunsByFlow) -> bool:
    """Whether it is a `deploy` that a `quantize` run will start: see `flows.support.builds`."""
    if not isinstance(subject, SubmissionSubject) or subject.flow != "deploy":
        return False
    plan = subject.submission.plan
    if subject.status is not Status.PENDING or not isinstance(plan, Plan):
        return False
    resource = subject.context.ledger.claims.resource(plan.model.artifact)
    if resource is None or resource.state is not State.WANTED:
        return False
    return any(run.idempotency_key == resource.build for run in active.get("quantize", ()))


def _mark_crashed(run_id: UUID, message: str) -> None:
    dispatch.force_state(run_id, Crashed(name=recovery.DEAD, message=message))
