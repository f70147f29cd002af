"""Wakes sleeping replicas for the API's requests, in background threads."""

import threading
import time
from collections.abc import Collection
from concurrent.futures import Future

from domain.deployment.gpu_slots import Occupant
from domain.deployment.resources import ReplicaPlan, ReplicaSpec
from domain.errors import Cancelled, explain
from domain.submission.lifecycle import Status
from services.context import Context
from services.runs.slots import hold_slot, log_to_claimants
from services.serving import replicas

FAILURE_SECONDS = 10  # how long a failed wake is reported, so that a client's retry sees it
_LOADING = "it to load"


class _Wake(Future[None]):
    waiting_for = _LOADING
    failed_at = 0.0


_wakes: dict[str, _Wake] = {}  # the latest of each replica, in this process
_wakes_lock = threading.Lock()


def wake(context: Context, plans: Collection[ReplicaPlan]) -> str:
    """Start waking the sleeping replicas, and return a description of what they are waiting for.

    None of them evicts another. A recent failure to wake one is raised, once.
    """
    keys = [plan.key for plan in plans]
    awake = context.ledger.slots.awake()
    reasons = [
        _start_waking(context, context.replica_spec(plan), keep_awake=keys)
        for plan in plans
        if not (plan.key in awake and context.runtime.address(plan.key))
    ]
    return reasons[0] if reasons else _LOADING


def _start_waking(context: Context, spec: ReplicaSpec, keep_awake: list[str]) -> str:
    with _wakes_lock:
        latest = _wakes.get(spec.name)
        if latest and latest.done():
            del _wakes[spec.name]
            if time.monotonic() - latest.failed_at < FAILURE_SECONDS:
                latest.result()
        if latest is None or latest.done():
            latest = _wakes[spec.name] = _Wake()
            arguments = (context, spec, keep_awake, latest)
            threading.Thread(target=_wake, args=arguments, daemon=True).start()
    return latest.waiting_for


def _wake(context: Context, spec: ReplicaSpec, keep_awake: list[str], progress: _Wake) -> None:
    def check_needed(_: str) -> None:
        if not context.ledger.claims.claimants(spec.name, Status.DEPLOYED):
            raise Cancelled("No submission needs the replica any more.")

    def waiting(reason: str) -> None:
        check_needed(reason)
        progress.waiting_for = reason

    try:
        with hold_slot(context, replicas.slot_request(spec), waiting, keep_awake) as slot:
            progress.waiting_for = _LOADING
            started = replicas.start(context, spec, slot, check_needed)
            replicas.await_ready(context, spec.name, check_needed, log=lambda _: None)
            context.ledger.slots.mark(spec.name, Occupant.AWAKE, context.settings.min_awake)
        if started:
            log_to_claimants(context, spec.name, "The replica has been woken for a request.")
        progress.set_result(None)
    except Cancelled:
        progress.set_result(None)
    except Exception as raised:
        error = explain(raised)
        progress.failed_at = time.monotonic()
        progress.set_exception(error)
        log_to_claimants(context, spec.name, f"The replica could not be woken: {error}", "ERROR")
