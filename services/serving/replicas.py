"""Replicas in their slots: starting them, waking them, and putting them to sleep."""

import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext

from blocks.downloads import Report
from blocks.replica_client import ReplicaClient
from domain.deployment.gpu_slots import Occupant, SlotRequest
from domain.deployment.resources import ReplicaPlan, ReplicaSpec
from domain.errors import Cancelled, Conflict, PaddockError, ReplicaError, explain
from domain.submission.lifecycle import Status
from services.context import Context
from services.serving.crashes import seconds_until_restart

Replicas = dict[str, ReplicaClient]


FAILURE_SECONDS = 10  # for which a failed wake is reported: long enough for a client that retries


class _Wake(Future[None]):
    waiting_for = "it to load"
    failed_at = 0.0


_wakes: dict[str, _Wake] = {}  # the latest of each replica, in this process
_wakes_lock = threading.Lock()


def slot(
    context: Context, want: SlotRequest, waiting: Report, spare: Collection[str] = ()
) -> AbstractContextManager[int]:
    def put_to_sleep(key: str) -> None:
        context.runtime.stop(key)
        tell(context, key, f"The replica sleeps, since {want.purpose} needed its slot.")

    capacity = context.capacities[want.gpu_class]
    return context.ledger.slots.use(want, capacity, waiting, put_to_sleep, spare)


def heavy_turn(context: Context, flow: str, waiting: Report) -> AbstractContextManager[None]:
    """One machine does one heavy job at a time. Someone is waiting for `quantize`."""
    if context.on_cluster:
        return nullcontext()
    purpose = f"the machine, which is busy with a {flow} run"
    return context.ledger.locks.hold("heavy", purpose, waiting, priority=int(flow == "quantize"))


def check_room(context: Context, replicas: Iterable[ReplicaPlan | ReplicaSpec]) -> None:
    """Raises unless they can all be awake at once."""
    needs = defaultdict(list)
    for each in replicas:
        needs[each.gpu_class].append(each.memory)
    for gpu_class, memories in needs.items():
        if (capacity := context.capacities.get(gpu_class)) is None:
            raise Conflict(f"The GPU class {gpu_class!r} is gone.", "Resubmit the model.")
        if len(memories) > capacity.slots:
            raise Conflict(
                f"The blend needs {len(memories)} replicas at once, and there are slots for only "
                f"{capacity.slots}.",
                "Blend fewer models, or raise the setting slots.",
            )
        if not capacity.holds(memories):
            raise Conflict(
                f"The blend's replicas need {sum(memories) / 1e9:.3g} GB of memory at once, and "
                f"there are {capacity.memory / 1e9:.3g} GB for models.",
                "Blend fewer models, or raise the setting memory_gb.",
            )


def slot_request(spec: ReplicaSpec) -> SlotRequest:
    return SlotRequest(
        name=spec.name, gpu_class=spec.gpu_class, purpose="a replica", memory=spec.memory
    )


def start(context: Context, spec: ReplicaSpec, number: int, report: Report) -> bool:
    """Start the replica in its slot, unless it runs. `report` raises if nobody wants it."""
    with context.ledger.locks.hold(spec.name, "the replica to be started or removed", report):
        while seconds_until_restart(context, spec.name):
            report("a moment, since the replica has died")
            time.sleep(1)
        report("starting the replica")
        if started := context.start_replica(spec, number, report):
            context.ledger.slots.mark(spec.name, Occupant.LOADING)
    return started


def await_ready(context: Context, name: str, report: Report, relay: Report) -> ReplicaClient:
    """Wait until the replica answers. What it says, and what holds it up, goes to `relay`."""
    if (replica := context.replica(name)) and replica.health():
        return replica
    runtime, timeout = context.runtime_of(name), context.settings.replica_start_timeout
    deadline = time.monotonic() + timeout
    lines, problems = 0, set()
    while True:
        problem, replica = runtime.problem(name), context.replica(name)
        ready = replica and replica.health()  # KServe may call it Ready before it answers.
        for line in runtime.output(name)[lines:]:
            lines += 1
            if not line.startswith((" ", "Traceback")):
                relay(f"replica: {line}")
        if replica and ready:
            return replica
        if problem and problem.permanent:
            context.store.manifest(name)  # Raises in an outage, which is then the likely cause.
            raise problem.as_error(ReplicaError)
        if time.monotonic() > deadline:
            late = f"The replica was not ready after {timeout:g} s."
            raise (
                ReplicaError(f"{late} {problem.cause}", problem.remedy)
                if problem
                else ReplicaError(
                    late, "For a large model, raise the setting replica_start_timeout."
                )
            )
        if problem and problem not in problems:
            problems.add(problem)
            relay(f"replica: {problem.cause}")
        report(problem.cause if problem else "loading the model")
        time.sleep(0.5)


def wake(context: Context, servings: Collection[ReplicaPlan]) -> str:
    """Wake those that sleep, in the background and not at each other's cost.

    Says what that waits for. A failure is raised once, if it is recent.
    """
    keys, awake = [serving.key for serving in servings], context.ledger.slots.awake()
    waits = [
        _wake_once(context, context.replica_spec(serving), keys)
        for serving in servings
        if not (serving.key in awake and context.runtime.address(serving.key))
    ]
    return next(iter(waits), "it to load")


def _wake_once(context: Context, spec: ReplicaSpec, spare: list[str]) -> str:
    with _wakes_lock:
        current = _wakes.get(spec.name)
        if current and current.done():
            del _wakes[spec.name]
            if time.monotonic() - current.failed_at < FAILURE_SECONDS:
                current.result()
        if current is None or current.done():
            current = _wakes[spec.name] = _Wake()
            threading.Thread(
                target=_wake, args=(context, spec, spare, current), daemon=True
            ).start()
    return current.waiting_for


def _wake(context: Context, spec: ReplicaSpec, spare: list[str], progress: _Wake) -> None:
    def still_wanted(_: str) -> None:
        if not context.ledger.claims.claimants(spec.name, Status.DEPLOYED):
            raise Cancelled("The replica is no longer wanted.")

    def waiting(reason: str) -> None:
        still_wanted(reason)
        progress.waiting_for = reason

    try:
        with slot(context, slot_request(spec), waiting, spare) as number:
            progress.waiting_for = "it to load"
            started = start(context, spec, number, still_wanted)
            await_ready(context, spec.name, still_wanted, relay=lambda _: None)
            context.ledger.slots.mark(spec.name, Occupant.AWAKE, context.settings.min_awake)
        if started:
            tell(context, spec.name, "The replica has been woken for a request.")
        progress.set_result(None)
    except Cancelled:
        progress.set_result(None)
    except Exception as raised:
        error: PaddockError = explain(raised)
        progress.failed_at = time.monotonic()
        progress.set_exception(error)
        tell(context, spec.name, f"The replica could not be woken: {error}", "ERROR")


def tell(context: Context, key: str, entry: str, level: str = "INFO") -> None:
    context.ledger.logs.write(context.ledger.claims.claimants(key), level, entry)
