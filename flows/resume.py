"""Takes up what was under way when a one-machine platform last stopped, however it stopped."""

from prefect import get_client
from prefect.client.schemas import StateType
from prefect.client.schemas.filters import FlowRunFilter
from prefect.states import Crashed

from flows import dispatch, rankers
from flows.world import World

_UNFINISHED = [StateType.SCHEDULED, StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]


def resume(world: World) -> None:
    """Call before any flow runs. The ledger says what is owed; Prefect's old runs are closed."""
    unfinished = FlowRunFilter.model_validate({"state": {"type": {"any_": _UNFINISHED}}})
    with get_client(sync_client=True) as client:
        while runs := client.read_flow_runs(flow_run_filter=unfinished):
            for run in runs:
                if run.auto_scheduled:  # A closed one would never be scheduled again.
                    client.delete_flow_run(run.id)
                else:
                    client.set_flow_run_state(run.id, Crashed(message="Stopped."), force=True)

    ledger = world.ledger
    ledger.locks.clear()
    ledger.claims.rebuild_interrupted()
    for submission_id, flow in ledger.journal.requeue_interrupted():
        if flow == "quantize":  # `deploy` starts it again.
            ledger.journal.drop_run(submission_id, flow)
        else:
            ledger.journal.write([submission_id], "INFO", f"{flow}: resuming after a restart")
            dispatch.start(flow, ledger.submissions.get(submission_id))
    for judging_id in ledger.judgings.unfinished():
        dispatch.start_judging(judging_id)
    for training in ledger.rankers.all():
        if training.outcome.open:
            rankers.start(world, training.version)
