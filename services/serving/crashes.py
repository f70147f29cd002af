"""Replicas that die: each restart waits longer, and one that keeps dying is retired."""

from contextlib import suppress
from datetime import UTC, datetime

from domain.deployment.gpu_slots import Occupant
from domain.deployment.resources import Problem
from domain.errors import Cancelled, Conflict
from domain.submission.lifecycle import Status
from services.context import Context
from services.submissions import actions


def seconds_until_restart(context: Context, name: str, hung: Problem | None = None) -> float:
    """Takes note if the replica has died, and ends it if it has `hung`. Hold its lock meanwhile."""
    ledger, delays = context.ledger, context.settings.restart_delays
    problem = (hung or context.runtime.problem(name)) if name in context.runtime.names() else None
    if problem and problem.permanent:
        context.store.manifest(name)  # Raises in an outage, for which no replica is to blame.
        ledger.slots.mark(name, Occupant.LOADING)
        context.runtime.stop(name)
        ledger.crashes.record(name)
        ledger.logs.write(ledger.claims.claimants(name), "WARNING", problem.cause)
        if (count := len(ledger.crashes.recent(name))) > len(delays):
            _retire(context, name, f"its replica died {count} times in an hour. {problem.cause}")
    if not (deaths := ledger.crashes.recent(name)):
        return 0
    delay = delays[min(len(deaths), len(delays)) - 1]
    return max(0, delay - (datetime.now(UTC) - deaths[-1]).total_seconds())


def _retire(context: Context, name: str, reason: str) -> None:
    for submission_id in context.ledger.claims.claimants(name, Status.DEPLOYED):
        with suppress(Conflict, Cancelled):  # Its owner has changed it meanwhile.
            inactive = context.ledger.submissions.transition(
                submission_id, Status.INACTIVE, "reconcile", reason
            )
            actions.start_due(context, inactive)
    context.ledger.crashes.forget(name)
