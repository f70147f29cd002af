"""Finds the work that the ledger owes and that nobody is doing."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from uuid import UUID

from prefect import get_client
from prefect.client.schemas import FlowRun, StateType
from prefect.client.schemas.filters import FlowRunFilter
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed

from domain.errors import PaddockError
from domain.submission import Outcome, Submission
from flows import dispatch, recovery
from flows.world import World

GRACE = timedelta(seconds=10)  # for an event or a request that is on its way to Prefect
SILENCE = timedelta(seconds=120)  # for a run that Prefect has started, to send its first heartbeat
_UNFINISHED = [StateType.SCHEDULED, StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]


def bury_zombies(world: World) -> list[str]:
    """End the runs that are said to be under way and have no heartbeat. Gives their ids."""
    ledger = world.ledger
    running = {
        run.prefect_run_id: (name, run.flow)
        for name, run in ledger.journal.open_runs()
        if run.outcome is Outcome.RUNNING and run.prefect_run_id
    }
    unfinished = {str(run.id): run for run in _unfinished()}
    silent = {
        run_id for run_id, run in unfinished.items() if _should_beat(world, run, run_id in running)
    }
    zombies = sorted((silent | (running.keys() - unfinished.keys())) - ledger.locks.beating())
    for run_id in zombies:
        ledger.locks.revoke(run_id)
        if run_id in silent:
            _crash(UUID(run_id), "Its heartbeat stopped.")
        if run_id in running:
            name, flow = running[run_id]
            recovery.settle(world, ledger.submissions.get(name), flow, run_id, _cause(run_id))
        else:
            ledger.journal.close_stages(run_id)
    return zombies


def _should_beat(world: World, run: FlowRun, has_begun: bool) -> bool:
    """Not while it waits for its time or, on a cluster, with its escort for a pod."""
    assert run.state
    if run.state.is_running() and has_begun:
        return True
    escorted = world.on_cluster and run.state.is_pending() and run.infrastructure_pid
    overdue = datetime.now(UTC) - run.state.timestamp > SILENCE
    return overdue and not (run.state.is_scheduled() or escorted)


def _cause(run_id: str) -> PaddockError:
    """A run that could not reach the ledger has told Prefect why it ended."""
    with (
        dispatch.reaching_prefect(),
        get_client(sync_client=True) as client,
        suppress(ObjectNotFound),  # as after a restore
    ):
        if (state := client.read_flow_run(UUID(run_id)).state) and state.is_failed():
            return recovery.cause_of(state)
    return recovery.killed()


def start_stalled(world: World, grace: timedelta = GRACE) -> list[str]:
    """Start what is queued in the ledger and unknown to Prefect. Gives the runs' names."""
    ledger, overdue = world.ledger, datetime.now(UTC) - grace
    queued = [each for each in ledger.journal.open_runs() if each[1].outcome is Outcome.QUEUED]
    under_way, started = _subjects(), []
    for name, run in queued:
        flow = run.flow.partition("@")[0]
        late = (run.due or overdue) <= overdue and (flow, name) not in under_way
        if late and ledger.journal.run(name, run.flow) == run:
            ledger.journal.write([name], "INFO", f"{run.flow}: no run was under way, so one starts")
            _start(run.flow, ledger.submissions.get(name))
            started.append(f"{run.flow} {name}")
    for name in ledger.judgings.unfinished():
        if ("judge", name) not in under_way and ledger.judgings.get(name).timestamp <= overdue:
            dispatch.start_judging(name)
            started.append(f"judge {name}")
    for training in ledger.rankers.all():
        late = training.timestamp <= overdue and ("train-reward", training.version) not in under_way
        if late and training.outcome.open:
            dispatch.start_training(training.version, next(iter(world.slots)))
            started.append(f"train-reward v{training.version}")
    return started


def resume(world: World) -> None:
    """For a runner that starts on one machine: no flow runs, whatever Prefect or the ledger say."""
    ledger = world.ledger
    for run in _unfinished():
        if run.auto_scheduled:  # A closed one would never be scheduled again.
            with get_client(sync_client=True) as client, suppress(ObjectNotFound):
                client.delete_flow_run(run.id)
        else:
            _crash(run.id, "The platform was stopped.")
    for run_id in ledger.locks.beating():
        ledger.locks.revoke(run_id)
    ledger.claims.rebuild_interrupted()
    ledger.journal.requeue_interrupted()
    start_stalled(world, grace=timedelta())


def _start(flow: str, submission: Submission) -> None:
    """First under the key of whoever should have, who may only be slow."""
    first = dispatch.read(dispatch.start_once(flow, submission))
    if first.state and first.state.is_final():
        dispatch.start(flow, submission)


def _subjects() -> set[tuple[str, object]]:
    """The flow of each unfinished run, with what it is for."""
    with dispatch.reaching_prefect(), get_client(sync_client=True) as client:
        flows = {flow.id: flow.name for flow in client.read_flows()}
    return {
        (flows.get(run.flow_id, ""), run.parameters[subject])
        for run in _unfinished()
        for subject in run.parameters.keys() & {"submission_id", "judging_id", "version"}
    }


def _unfinished() -> list[FlowRun]:
    which = FlowRunFilter.model_validate({"state": {"type": {"any_": _UNFINISHED}}})
    found: list[FlowRun] = []
    with dispatch.reaching_prefect(), get_client(sync_client=True) as client:
        while page := client.read_flow_runs(flow_run_filter=which, offset=len(found)):
            found += page
    return [run for run in found if run.deployment_id]


def _crash(run_id: UUID, message: str) -> None:
    with dispatch.reaching_prefect(), get_client(sync_client=True) as client:
        client.set_flow_run_state(
            run_id, Crashed(name=recovery.BURIED, message=message), force=True
        )
