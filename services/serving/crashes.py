"""Backoff for replicas that crash. The submissions of one that keeps crashing are deactivated."""

from contextlib import suppress
from datetime import UTC, datetime

from domain.deployment.gpu_slots import Occupant
from domain.deployment.resources import Problem
from domain.errors import Cancelled, Conflict
from domain.submission.lifecycle import Status
from services.context import Context
from services.runs.slots import log_to_claimants
from services.runs.subjects import start_due_flows


def seconds_until_restart(context: Context, name: str, hung: Problem | None = None) -> float:
    """Record any new crash, and return the remaining backoff. Hold the replica's lock."""
    if name in context.runtime.names():
        problem = hung or context.runtime.problem(name)
        if problem and problem.permanent:
            _record_crash(context, name, problem)
    crashes = context.ledger.crashes.recent(name)
    if not crashes:
        return 0
    delays = context.settings.restart_delays
    delay = delays[min(len(crashes), len(delays)) - 1]
    return max(0, delay - (datetime.now(UTC) - crashes[-1]).total_seconds())


def _record_crash(context: Context, name: str, problem: Problem) -> None:
    ledger = context.ledger
    context.store.manifest(name)  # Raises if the store is down, which must not count as a crash.
    ledger.slots.mark(name, Occupant.LOADING)
    context.runtime.stop(name)
    ledger.crashes.record(name)
    log_to_claimants(context, name, problem.cause, "WARNING")
    count = len(ledger.crashes.recent(name))
    if count > len(context.settings.restart_delays):
        _deactivate(context, name, f"its replica died {count} times in an hour. {problem.cause}")


def _deactivate(context: Context, name: str, reason: str) -> None:
    for submission_id in context.ledger.claims.claimants(name, Status.DEPLOYED):
        with suppress(Conflict, Cancelled):  # Its owner has changed the status meanwhile.
            inactive = context.ledger.submissions.transition(
                submission_id, Status.INACTIVE, "reconcile", reason
            )
            start_due_flows(context, inactive)
    context.ledger.crashes.forget(name)
