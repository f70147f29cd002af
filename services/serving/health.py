"""Finds the replicas that have died or hung in their slots, and restarts them."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import NamedTuple

from blocks.ledger.locks import give_up
from domain.deployment.gpu_slots import Holder, Occupant
from domain.deployment.resources import Problem, ReplicaSpec
from domain.errors import Unresponsive
from domain.submission.lifecycle import Status
from services.context import Context
from services.serving import replicas
from services.serving.crashes import seconds_until_restart

SHORT_DELAY = 5  # seconds that a restart waits for, instead of leaving it to the next run


class Finding(NamedTuple):
    name: str
    loaded: bool = False  # It is well, but its slot says that it loads: nobody waited for it.
    hung: Problem | None = None


def examine(context: Context) -> list[Finding]:
    """The replicas that need attention. It changes nothing."""
    holders = [
        holder
        for gpu_class in context.slots
        for holder in context.ledger.slots.of(gpu_class)[0]
        if holder.occupant is not Occupant.JOB
    ]
    with ThreadPoolExecutor(16) as pool:
        findings = filter(None, pool.map(lambda holder: _examine(context, holder), holders))
    # A `deploy` run restarts its own replica, once that has ended.
    claimants = context.ledger.claims.claimants
    return [
        each for each in findings if claimants(each.name, None if each.hung else Status.DEPLOYED)
    ]


def repair(context: Context, finding: Finding) -> bool:
    """Says whether it restarted the replica. Raises `Cancelled` rather than wait for others."""
    ledger, name = context.ledger, finding.name
    if finding.loaded:
        ledger.slots.mark(name, Occupant.AWAKE)
        return False
    if (spec := _spec(context, name)) is None:
        return False
    capacity = context.capacities[spec.gpu_class]
    with (
        # If it has just been put to sleep, it evicts nobody.
        ledger.slots.use(replicas.slot_request(spec), capacity, give_up, give_up) as number,
        ledger.locks.hold_if_free(name, "the replica to be restarted"),
    ):
        delay = seconds_until_restart(context, name, finding.hung)
        if delay > SHORT_DELAY or not ledger.claims.claimants(name, Status.DEPLOYED):
            return False
        time.sleep(delay)
        if started := context.start_replica(spec, number, lambda _: None):
            ledger.slots.mark(name, Occupant.LOADING)
            replicas.tell(context, name, "The replica has been restarted.")
    return started


def _examine(context: Context, holder: Holder) -> Finding | None:
    unattended = holder.occupant is Occupant.LOADING and not holder.users
    try:
        if (replica := context.replica(holder.name)) and asyncio.run(replica.probe()):
            return Finding(holder.name, loaded=True) if unattended else None
    except Unresponsive as error:
        if holder.occupant is Occupant.AWAKE:
            return Finding(holder.name, hung=Problem(cause=error.cause, remedy=""))
    if problem := context.runtime.problem(holder.name):
        return Finding(holder.name) if problem.permanent else None
    timeout = context.settings.replica_start_timeout
    if unattended and (datetime.now(UTC) - holder.since).total_seconds() > timeout:
        late = Problem(cause=f"The replica was not ready after {timeout:g} s.", remedy="")
        return Finding(holder.name, hung=late)
    return None


def _spec(context: Context, name: str) -> ReplicaSpec | None:
    for submission_id in context.ledger.claims.claimants(name):
        for each in context.ledger.submissions.get(submission_id).planned.replicas:
            if each.key == name:
                return context.replica_spec(each)
    return None
