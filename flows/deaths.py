"""Replicas that die: each restart waits longer, and one that keeps dying is retired."""

from contextlib import suppress
from datetime import UTC, datetime

from domain.errors import Cancelled, Conflict
from domain.lifecycle import Status
from domain.resources import Trouble
from domain.slots import Occupant
from flows import actions
from flows.world import World


def seconds_until_restart(world: World, name: str, hung: Trouble | None = None) -> float:
    """Takes note if the replica has died, and ends it if it has `hung`. Hold its lock meanwhile."""
    ledger, delays = world.ledger, world.settings.restart_delays
    trouble = (hung or world.runtime.trouble(name)) if name in world.runtime.names() else None
    if trouble and trouble.lasting:
        world.store.manifest(name)  # Raises in an outage, for which no replica is to blame.
        ledger.slots.mark(name, Occupant.LOADING)
        world.runtime.stop(name)
        ledger.deaths.record(name)
        ledger.journal.write(ledger.claims.claimants(name), "WARNING", trouble.cause)
        if (count := len(ledger.deaths.recent(name))) > len(delays):
            _retire(world, name, f"its replica died {count} times in an hour. {trouble.cause}")
    if not (deaths := ledger.deaths.recent(name)):
        return 0
    delay = delays[min(len(deaths), len(delays)) - 1]
    return max(0, delay - (datetime.now(UTC) - deaths[-1]).total_seconds())


def _retire(world: World, name: str, reason: str) -> None:
    for submission_id in world.ledger.claims.claimants(name, Status.DEPLOYED):
        with suppress(Conflict, Cancelled):  # Its owner has changed it meanwhile.
            inactive = world.ledger.submissions.transition(
                submission_id, Status.INACTIVE, "reconcile", reason
            )
            actions.start_due(world, inactive)
    world.ledger.deaths.forget(name)
