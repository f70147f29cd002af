"""Finds the replicas that have died or hung in their slots, and restarts them."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import NamedTuple

from blocks.ledger.locks import give_up
from domain.errors import Unresponsive
from domain.lifecycle import Status
from domain.resources import ReplicaSpec, Trouble
from domain.slots import Holder, Occupant
from flows import serving
from flows.deaths import seconds_until_restart
from flows.world import World

SHORT_DELAY = 5  # seconds that a restart waits for, instead of leaving it to the next run


class Finding(NamedTuple):
    name: str
    loaded: bool = False  # It is well, but its slot says that it loads: nobody waited for it.
    hung: Trouble | None = None


def examine(world: World) -> list[Finding]:
    """The replicas that need attention. It changes nothing."""
    holders = [
        holder
        for gpu_class in world.slots
        for holder in world.ledger.slots.of(gpu_class)[0]
        if holder.occupant is not Occupant.JOB
    ]
    with ThreadPoolExecutor(16) as pool:
        findings = filter(None, pool.map(lambda holder: _examine(world, holder), holders))
    # A `deploy` run restarts its own replica, once that has ended.
    claimants = world.ledger.claims.claimants
    return [
        each for each in findings if claimants(each.name, None if each.hung else Status.DEPLOYED)
    ]


def repair(world: World, finding: Finding) -> bool:
    """Says whether it restarted the replica. Raises `Cancelled` rather than wait for others."""
    ledger, name = world.ledger, finding.name
    if finding.loaded:
        ledger.slots.mark(name, Occupant.AWAKE)
        return False
    if (spec := _spec(world, name)) is None:
        return False
    capacity = world.capacities[spec.gpu_class]
    with (
        # If it has just been put to sleep, it evicts nobody.
        ledger.slots.use(serving.want_of(spec), capacity, give_up, give_up) as number,
        ledger.locks.hold_if_free(name, "the replica to be restarted"),
    ):
        delay = seconds_until_restart(world, name, finding.hung)
        if delay > SHORT_DELAY or not ledger.claims.claimants(name, Status.DEPLOYED):
            return False
        time.sleep(delay)
        if started := world.start_replica(spec, number, lambda _: None):
            ledger.slots.mark(name, Occupant.LOADING)
            serving.tell(world, name, "The replica has been restarted.")
    return started


def _examine(world: World, holder: Holder) -> Finding | None:
    unattended = holder.occupant is Occupant.LOADING and not holder.users
    try:
        if (replica := world.replica(holder.name)) and asyncio.run(replica.probe()):
            return Finding(holder.name, loaded=True) if unattended else None
    except Unresponsive as error:
        if holder.occupant is Occupant.AWAKE:
            return Finding(holder.name, hung=Trouble(cause=error.cause, remedy=""))
    if trouble := world.runtime.trouble(holder.name):
        return Finding(holder.name) if trouble.lasting else None
    timeout = world.settings.replica_start_timeout
    if unattended and (datetime.now(UTC) - holder.since).total_seconds() > timeout:
        late = Trouble(cause=f"The replica was not ready after {timeout:g} s.", remedy="")
        return Finding(holder.name, hung=late)
    return None


def _spec(world: World, name: str) -> ReplicaSpec | None:
    for submission_id in world.ledger.claims.claimants(name):
        for each in world.ledger.submissions.get(submission_id).planned.servings:
            if each.key == name:
                return world.replica_spec(each)
    return None
