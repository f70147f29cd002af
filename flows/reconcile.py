"""end zombie runs → start stalled work → restart dead replicas → remove orphans → trim history"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

from prefect import flow, get_client, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State
from prefect.client.schemas.filters import FlowRunFilter
from prefect.exceptions import ObjectNotFound
from prefect.states import Completed, Failed

from domain.errors import Cancelled, PaddockError, explain
from domain.lifecycle import Status
from domain.slots import Occupant
from flows import orphans, owed, quiet, recovery, serving
from flows.world import World

HISTORY = timedelta(days=1)  # of scheduled runs that went well

quiet.drop_expected_tracebacks()


@flow
def reconcile() -> State:
    """Compare what exists with what the ledger says should, and repair the difference."""
    world, repairs, errors = World.load(), 0, []
    steps = (end_zombie_runs, start_stalled_work, restart_replicas, remove_orphans, trim_history)
    try:
        with recovery.heartbeat(world), world.ledger.locks.hold_if_free("reconcile", "reconcile"):
            for step in steps:
                try:
                    for name in step(world):
                        get_run_logger().info("%s: %s", step.task_run_name, name)
                        repairs += 1
                except Exception as error:  # A store that is down keeps no replica from restarting.
                    errors.append(str(explain(error)))
    except Cancelled:
        return Completed(name="Skipped", message="Another run is at work.")
    except PaddockError as error:
        errors.append(str(error))
    return Failed(message=" ".join(errors)) if errors else Completed(message=f"{repairs} repaired.")


@task(task_run_name="end zombie runs", cache_policy=NO_CACHE)
def end_zombie_runs(world: World) -> list[str]:
    return owed.bury_zombies(world)


@task(task_run_name="start stalled work", cache_policy=NO_CACHE)
def start_stalled_work(world: World) -> list[str]:
    return owed.start_stalled(world)


@task(task_run_name="restart dead replicas", cache_policy=NO_CACHE)
def restart_replicas(world: World) -> list[str]:
    """Those that hold a slot. It waits for none of them to load."""
    deployed = world.ledger.submissions.with_status(Status.DEPLOYED)
    wanted = {each.key: each for submission in deployed for each in submission.planned.servings}
    restarted = []
    for gpu_class in world.slots:
        for holder in world.ledger.slots.of(gpu_class)[0]:
            if holder.name in wanted and holder.occupant is not Occupant.JOB:
                with _by_itself(holder.name):
                    if serving.revive(world, world.replica_spec(wanted[holder.name]), holder):
                        restarted.append(holder.name)
    return restarted


@task(task_run_name="remove orphans", cache_policy=NO_CACHE)
def remove_orphans(world: World) -> list[str]:
    return list(orphans.remove_orphans(world, _by_itself))


@task(task_run_name="trim history", cache_policy=NO_CACHE)
def trim_history(world: World) -> list[str]:
    """Or Prefect's database would grow by thousands of runs a day."""
    old = {
        "tags": {"all_": ["auto-scheduled"]},
        "state": {"type": {"any_": ["COMPLETED"]}},
        "start_time": {"before_": datetime.now(UTC) - HISTORY},
    }
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        for run in client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(old)):
            client.delete_flow_run(run.id)
    return []


@contextmanager
def _by_itself(name: str) -> Iterator[None]:
    """One thing that is busy or beyond repair holds up no other."""
    try:
        yield
    except Cancelled:
        pass
    except (PaddockError, OSError) as error:
        get_run_logger().warning("%s is left as it is: %s", name, explain(error))
