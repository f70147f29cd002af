"""Finds the runs that have died, and the queued runs that Prefect is not running."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import chain
from typing import NamedTuple
from uuid import UUID

from prefect import get_client
from prefect.client.schemas import FlowRun, State
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed

from domain.deployment.resources import State as BuildState
from domain.errors import NotFound, PaddockError
from domain.submission.lifecycle import Status
from domain.submission.plan import Plan
from domain.submission.submission import Outcome, Run
from flows.support import recovery
from services.context import Context
from services.runs import dispatch

GRACE = timedelta(seconds=10)  # for an event or a request that is on its way to Prefect
SILENCE = timedelta(seconds=120)  # for a run that Prefect has started, to send its first heartbeat

Unfinished = Mapping[str, list[FlowRun]]  # by flow


class Stalled(NamedTuple):
    name: str
    start: Callable[[], None]


def find_zombies(context: Context) -> list[str]:
    """The runs that are said to be under way, have no heartbeat, and have not just ended.

    The order of the reads matters: a run may end between any two of them.
    """
    locks, begun = context.ledger.locks, _running(context)
    unfinished = {str(run.id): run for run in chain(*dispatch.unfinished().values())}
    beating = locks.live_runs()
    ended, still_running = locks.recently_ended(), _running(context)
    silent = {key for key, run in unfinished.items() if _should_beat(context, run, key in begun)}
    unrecorded = (begun.keys() & still_running.keys()) - unfinished.keys()
    return sorted(((silent - ended) | unrecorded) - beating)


def bury_zombies(context: Context) -> list[str]:
    """Gives their ids."""
    ledger, zombies = context.ledger, find_zombies(context)
    running = _running(context)
    for run_id in zombies:
        ledger.locks.revoke(run_id)
        state = _state(run_id)
        if state and not state.is_final():
            _crash(UUID(run_id), "Its heartbeat stopped.")
            cause: PaddockError = recovery.silent()
        else:  # A run that could not reach the ledger has told Prefect why it ended.
            cause = recovery.cause_of(state) if state and state.is_failed() else recovery.killed()
        if run_id in running:
            name, flow = running[run_id]
            recovery.settle(context, ledger.submissions.get(name), flow, run_id, cause)
        else:
            ledger.runs.close_stages(run_id)
    return zombies


def find_stalled(context: Context, grace: timedelta = GRACE) -> list[Stalled]:
    """What is queued in the ledger, and unknown to Prefect."""
    ledger, overdue = context.ledger, datetime.now(UTC) - grace
    queued = [
        (name, run)
        for name, run in ledger.runs.open_runs()
        if run.outcome is Outcome.QUEUED and (run.due or overdue) <= overdue
    ]
    if not (queued or ledger.judge_runs.unfinished() or _open_trainings(context, overdue)):
        return []
    unfinished = active_runs(context)  # Each is read again after this, since it may have ended.

    def is_idle(flow: str, parameter: str, subject: object) -> bool:
        return all(run.parameters.get(parameter) != subject for run in unfinished.get(flow, ()))

    stalled = [
        Stalled(f"{run.flow} {name}", partial(_start, context, name, run))
        for name, run in queued
        if is_idle(run.flow.partition("@")[0], "submission_id", name)
        and ledger.runs.get(name, run.flow) == run
        and not (run.flow == "deploy" and _awaits_build(context, name, unfinished))
    ]
    stalled += [
        Stalled(f"judge {name}", partial(dispatch.start_judging, name))
        for name in ledger.judge_runs.unfinished()
        if is_idle("judge", "judging_id", name) and ledger.judge_runs.get(name).timestamp <= overdue
    ]
    gpu_class = next(iter(context.slots))
    return stalled + [
        Stalled(f"train-reward v{version}", partial(dispatch.start_training, version, gpu_class))
        for version in _open_trainings(context, overdue)
        if is_idle("train-reward", "version", version)
    ]


def active_runs(context: Context) -> Unfinished:
    """Without those that have ended, and could not tell Prefect."""
    unfinished, ended = dispatch.unfinished(), context.ledger.locks.recently_ended()
    return {
        flow: [run for run in runs if str(run.id) not in ended] for flow, runs in unfinished.items()
    }


def start_stalled(context: Context, grace: timedelta = GRACE) -> list[str]:
    """Gives the runs' names."""
    stalled = find_stalled(context, grace)
    for each in stalled:
        each.start()
    return [each.name for each in stalled]


def resume(context: Context) -> None:
    """For a runner that starts on one machine: no flow runs, whatever Prefect or the ledger say."""
    ledger = context.ledger
    for run in chain(*dispatch.unfinished().values()):
        if run.auto_scheduled:  # A closed one would never be scheduled again.
            with get_client(sync_client=True) as client, suppress(ObjectNotFound):
                client.delete_flow_run(run.id)
        else:
            _crash(run.id, "The platform was stopped.")
    for run_id in ledger.locks.live_runs():
        ledger.locks.revoke(run_id)
    ledger.claims.rebuild_interrupted()
    ledger.runs.requeue_interrupted()
    start_stalled(context, grace=timedelta())


def _running(context: Context) -> dict[str, tuple[str, str]]:
    """The submission and the flow of each Prefect run that the ledger takes for running."""
    return {
        run.prefect_run_id: (name, run.flow)
        for name, run in context.ledger.runs.open_runs()
        if run.outcome is Outcome.RUNNING and run.prefect_run_id
    }


def _should_beat(context: Context, run: FlowRun, has_begun: bool) -> bool:
    """Not while it waits for its time or, on a cluster, with its escort for a pod."""
    assert run.state
    if run.state.is_running() and has_begun:
        return True
    escorted = context.on_cluster and run.state.is_pending() and run.infrastructure_pid
    overdue = datetime.now(UTC) - run.state.timestamp > SILENCE
    return overdue and not (run.state.is_scheduled() or escorted)


def _state(run_id: str) -> State | None:
    with suppress(NotFound):  # as after a restore
        return dispatch.read(UUID(run_id)).state
    return None


def _open_trainings(context: Context, overdue: datetime) -> list[int]:
    trainings = context.ledger.rankers.all()
    return [each.version for each in trainings if each.outcome.open and each.timestamp <= overdue]


def _awaits_build(context: Context, name: str, unfinished: Unfinished) -> bool:
    """The `quantize` run starts such a `deploy` when it ends: see `flows.support.builds`."""
    submission = context.ledger.submissions.get(name)
    if submission.status is not Status.PENDING or not isinstance(submission.plan, Plan):
        return False
    resource = context.ledger.claims.resource(submission.plan.model.artifact)
    if resource is None or resource.state is not BuildState.WANTED:
        return False
    return any(run.idempotency_key == resource.build for run in unfinished.get("quantize", ()))


def _start(context: Context, name: str, run: Run) -> None:
    """First under the key of whoever should have, who may only be slow."""
    context.ledger.logs.write([name], "INFO", f"{run.flow}: no run was under way, so one starts")
    submission = context.ledger.submissions.get(name)
    first = dispatch.read(dispatch.start_queued(submission, run))
    if first.state and first.state.is_final():
        dispatch.start(run.flow, submission)


def _crash(run_id: UUID, message: str) -> None:
    with dispatch.reaching_prefect(), get_client(sync_client=True) as client:
        client.set_flow_run_state(
            run_id, Crashed(name=recovery.BURIED, message=message), force=True
        )
