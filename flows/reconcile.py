"""end zombie runs → start stalled work → restart dead replicas → remove orphans → trim the arena"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from prefect import flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State
from prefect.states import Completed, Failed

from domain.errors import Cancelled, PaddockError, explain
from flows.support import log_filter, orphans, recovery, stalled
from services.context import Context
from services.serving import health

log_filter.drop_expected_tracebacks()


@flow
def reconcile() -> State:
    """Compare what exists with what the ledger says should, and repair the difference."""
    context, repairs, errors = Context.load(), 0, []
    steps = (end_zombie_runs, start_stalled_work, restart_replicas, remove_orphans, trim_arena)
    try:
        with (
            recovery.heartbeat(context),
            context.ledger.locks.hold_if_free("reconcile", "reconcile"),
        ):
            for step in steps:
                try:
                    for name in step(context):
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
def end_zombie_runs(context: Context) -> list[str]:
    return stalled.bury_zombies(context)


@task(task_run_name="start stalled work", cache_policy=NO_CACHE)
def start_stalled_work(context: Context) -> list[str]:
    return stalled.start_stalled(context)


@task(task_run_name="restart dead replicas", cache_policy=NO_CACHE)
def restart_replicas(context: Context) -> list[str]:
    """Those that hold a slot. It waits for none of them to load."""
    restarted = []
    for finding in health.examine(context):
        with _by_itself(finding.name):
            if health.repair(context, finding):
                restarted.append(finding.name)
    return restarted


@task(task_run_name="remove orphans", cache_policy=NO_CACHE)
def remove_orphans(context: Context) -> list[str]:
    return list(orphans.remove_orphans(context, _by_itself))


@task(task_run_name="trim the arena", cache_policy=NO_CACHE)
def trim_arena(context: Context) -> list[str]:
    removed = [
        f"the unfinished import {name}" for name in context.ledger.imports.discard_abandoned()
    ]
    expired = datetime.now(UTC) - timedelta(seconds=context.settings.unvoted_battle_ttl)
    if count := context.ledger.arena.remove_unvoted(before=expired):
        removed.append(f"{count:,} battle(s) without a vote")
    return removed


@contextmanager
def _by_itself(name: str) -> Iterator[None]:
    """One thing that is busy or beyond repair holds up no other."""
    try:
        yield
    except Cancelled:
        pass
    except (PaddockError, OSError) as error:
        get_run_logger().warning("%s is left as it is: %s", name, explain(error))
