"""Compares what exists with what the ledger says should exist, and repairs the difference."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from prefect import allow_failure

from domain.errors import Cancelled, PaddockError, explain
from flows.support import lost_runs, orphans
from flows.support.decorators import paddock_flow
from flows.support.stages import stage
from services.runs.run import current
from services.serving import health
from services.submissions import source_cache


# Its stages are not retried: the watcher starts another run while anything needs a repair.
@paddock_flow(if_running="skip")
def reconcile() -> str:
    """Compare what exists with what the ledger says should exist, and repair the difference."""
    # One repair's failure must not block another: replicas restart even while the store is down.
    dead = end_dead_runs.submit()
    stalled = start_stalled_runs.submit(wait_for=[allow_failure(dead)])
    replicas = restart_replicas.submit(wait_for=[allow_failure(dead)])
    orphaned = remove_orphans.submit(wait_for=[allow_failure(stalled), allow_failure(replicas)])
    evicted = trim_sources.submit(wait_for=[allow_failure(orphaned)])
    trimmed = trim_arena.submit()

    repairs: list[str] = []
    errors = []
    for future in (dead, stalled, replicas, orphaned, evicted, trimmed):
        try:
            repairs += future.result()
        except PaddockError as error:
            errors.append(f"{error.stage}: {error}")
    for repair in repairs:
        current().log(repair)
    if errors:
        raise PaddockError(" ".join(errors))
    return f"{len(repairs)} repaired."


@stage("end dead runs", retry=False)
def end_dead_runs() -> list[str]:
    return [f"Ended the dead run {run_id}" for run_id in lost_runs.end_dead(current().context)]


@stage("start stalled runs", retry=False)
def start_stalled_runs() -> list[str]:
    return [f"Started {name}" for name in lost_runs.start_stalled(current().context)]


@stage("restart replicas", retry=False)
def restart_replicas() -> list[str]:
    """Restart the crashed and hung replicas that hold a slot, without waiting for them to load."""
    context = current().context
    repairs = []
    for finding in health.find_unhealthy(context):
        with _skipping_errors(finding.name):
            if health.repair(context, finding):
                repairs.append(f"Restarted {finding.name}")
    return repairs


@stage("remove orphans", retry=False)
def remove_orphans() -> list[str]:
    context = current().context
    removed = []
    for key in orphans.find_orphans(context):
        with _skipping_errors(key):
            if orphans.remove_orphan(context, key):
                removed.append(key)
    removed += orphans.remove_partial_files(context.settings.home)
    return [f"Removed {name}" for name in removed]


@stage("trim the source cache", retry=False)
def trim_sources() -> list[str]:
    """A killed run, or a lowered limit, leaves the cache too large."""
    evicted = []
    with _skipping_errors("the source cache"):
        evicted = source_cache.trim(current().context)
    return [f"Evicted {key}" for key in evicted]


@stage("trim the arena", retry=False)
def trim_arena() -> list[str]:
    run = current()
    imports = run.ledger.imports.discard_abandoned()
    repairs = [f"Removed the unfinished import {name}" for name in imports]
    expired = datetime.now(UTC) - timedelta(seconds=run.settings.unvoted_battle_ttl)
    if count := run.ledger.arena.remove_unvoted(before=expired):
        repairs.append(f"Removed {count:,} battle(s) without a vote")
    if count := run.ledger.keeps.remove_undecided(before=expired):
        repairs.append(f"Removed {count:,} turn(s) of the model arena without a kept reply")
    if count := run.ledger.chats.remove_expired():
        repairs.append(f"Removed {count:,} expired chat(s)")
    return repairs


@contextmanager
def _skipping_errors(name: str) -> Iterator[None]:
    """A resource that is busy or cannot be repaired must not hold up the others."""
    try:
        yield
    except Cancelled:
        pass
    except (PaddockError, OSError) as error:
        current().log(f"Skipped {name}: {explain(error)}", "WARNING")
