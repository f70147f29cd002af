"""Finds the replicas that have crashed or hung in their slots, and restarts them."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from blocks.ledger.locks import give_up
from domain.deployment.gpu_slots import Holder, Occupant
from domain.deployment.resources import Problem, ReplicaSpec
from domain.errors import Unresponsive
from domain.submission.lifecycle import Status
from services.context import Context
from services.runs.slots import log_to_claimants
from services.serving.crashes import seconds_until_restart
from services.serving.replicas import slot_request

MAX_WAIT_SECONDS = 5  # A restart that is due later is left to the next `reconcile` run.


class UnhealthyReplica(NamedTuple):
    """A replica that needs a repair. Unless `loaded` or `hung` is set, it has exited."""

    name: str
    loaded: bool = False  # It is healthy, but still marked as loading: no run awaited it.
    hung: Problem | None = None


def find_unhealthy(context: Context) -> list[UnhealthyReplica]:
    """The replicas that need a repair. This changes nothing."""
    holders = []
    for gpu_class in context.slots:
        in_class, _ = context.ledger.slots.of(gpu_class)
        holders += [holder for holder in in_class if holder.occupant is not Occupant.JOB]
    with ThreadPoolExecutor(16) as pool:
        findings = list(pool.map(partial(_check, context), holders))
    return [finding for finding in findings if finding and _needs_repair(context, finding)]


def repair(context: Context, finding: UnhealthyReplica) -> bool:
    """Return whether the replica was restarted. Raises `Cancelled` instead of waiting."""
    ledger = context.ledger
    name = finding.name
    if finding.loaded:
        ledger.slots.mark(name, Occupant.AWAKE)
        return False
    spec = _spec(context, name)
    if spec is None:
        return False
    capacity = context.capacities[spec.gpu_class]
    with (
        # If it has just lost its slot, it must not evict another replica.
        ledger.slots.use(slot_request(spec), capacity, give_up, give_up) as slot,
        ledger.locks.hold_if_free(name, "the replica to be restarted"),
    ):
        delay = seconds_until_restart(context, name, finding.hung)
        if delay > MAX_WAIT_SECONDS or not ledger.claims.claimants(name, Status.DEPLOYED):
            return False
        time.sleep(delay)
        started = context.start_replica(spec, slot, lambda _: None)
        if started:
            ledger.slots.mark(name, Occupant.LOADING)
            log_to_claimants(context, name, "The replica has been restarted.")
    return started


def _needs_repair(context: Context, finding: UnhealthyReplica) -> bool:
    """A `deploy` run restarts its own replica after a crash, but cannot stop one that hangs."""
    status = None if finding.hung else Status.DEPLOYED
    return bool(context.ledger.claims.claimants(finding.name, status))


def _check(context: Context, holder: Holder) -> UnhealthyReplica | None:
    unattended = holder.occupant is Occupant.LOADING and not holder.users
    try:
        replica = context.replica(holder.name)
        if replica and asyncio.run(replica.probe()):
            return UnhealthyReplica(holder.name, loaded=True) if unattended else None
    except Unresponsive as error:
        if holder.occupant is Occupant.AWAKE:
            return UnhealthyReplica(holder.name, hung=Problem(cause=error.cause, remedy=""))
    if problem := context.runtime.problem(holder.name):
        return UnhealthyReplica(holder.name) if problem.permanent else None
    timeout = context.settings.replica_start_timeout
    if unattended and (datetime.now(UTC) - holder.since).total_seconds() > timeout:
        late = Problem(cause=f"The replica was not ready after {timeout:g} s.", remedy="")
        return UnhealthyReplica(holder.name, hung=late)
    return None


def _spec(context: Context, name: str) -> ReplicaSpec | None:
    for submission_id in context.ledger.claims.claimants(name):
        for spec in context.replica_specs(context.ledger.submissions.get(submission_id)):
            if spec.name == name:
                return spec
    return None
