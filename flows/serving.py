"""Replicas in their slots: starting them, waking them, and putting them to sleep."""

import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext

from blocks.downloads import Report
from blocks.replica_client import ReplicaClient
from domain.errors import Cancelled, Conflict, PaddockError, ReplicaError, explain
from domain.lifecycle import Status
from domain.resources import ReplicaSpec, Serving
from domain.slots import Occupant, Want
from flows.deaths import seconds_until_restart
from flows.world import World

Replicas = dict[str, ReplicaClient]


FAILURE_SECONDS = 10  # for which a failed wake is reported: long enough for a client that retries


class _Wake(Future[None]):
    waiting_for = "it to load"
    failed_at = 0.0


_wakes: dict[str, _Wake] = {}  # the latest of each replica, in this process
_wakes_lock = threading.Lock()


def slot(
    world: World, want: Want, waiting: Report, spare: Collection[str] = ()
) -> AbstractContextManager[int]:
    def put_to_sleep(key: str) -> None:
        world.runtime.stop(key)
        tell(world, key, f"The replica sleeps, since {want.purpose} needed its slot.")

    capacity = world.capacities[want.gpu_class]
    return world.ledger.slots.use(want, capacity, waiting, put_to_sleep, spare)


def heavy_turn(world: World, flow: str, waiting: Report) -> AbstractContextManager[None]:
    """One machine does one heavy job at a time. Someone is waiting for `quantize`."""
    if world.on_cluster:
        return nullcontext()
    purpose = f"the machine, which is busy with a {flow} run"
    return world.ledger.locks.hold("heavy", purpose, waiting, priority=int(flow == "quantize"))


def check_room(world: World, replicas: Iterable[Serving | ReplicaSpec]) -> None:
    """Raises unless they can all be awake at once."""
    needs = defaultdict(list)
    for each in replicas:
        needs[each.gpu_class].append(each.memory)
    for gpu_class, memories in needs.items():
        if (capacity := world.capacities.get(gpu_class)) is None:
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


def want_of(spec: ReplicaSpec) -> Want:
    return Want(name=spec.name, gpu_class=spec.gpu_class, purpose="a replica", memory=spec.memory)


def start(world: World, spec: ReplicaSpec, number: int, report: Report) -> bool:
    """Start the replica in its slot, unless it runs. `report` raises if nobody wants it."""
    with world.ledger.locks.hold(spec.name, "the replica to be started or removed", report):
        while seconds_until_restart(world, spec.name):
            report("a moment, since the replica has died")
            time.sleep(1)
        report("starting the replica")
        if started := world.start_replica(spec, number, report):
            world.ledger.slots.mark(spec.name, Occupant.LOADING)
    return started


def await_ready(world: World, name: str, report: Report, relay: Report) -> ReplicaClient:
    """Wait until the replica answers. What it says, and what holds it up, goes to `relay`."""
    if (replica := world.replica(name)) and replica.health():
        return replica
    runtime, timeout = world.runtime_of(name), world.settings.replica_start_timeout
    deadline = time.monotonic() + timeout
    lines, troubles = 0, set()
    while True:
        trouble, replica = runtime.trouble(name), world.replica(name)
        ready = replica and replica.health()  # KServe may call it Ready before it answers.
        for line in runtime.output(name)[lines:]:
            lines += 1
            if not line.startswith((" ", "Traceback")):
                relay(f"replica: {line}")
        if replica and ready:
            return replica
        if trouble and trouble.lasting:
            world.store.manifest(name)  # Raises in an outage, which is then the likely cause.
            raise trouble.as_error(ReplicaError)
        if time.monotonic() > deadline:
            late = f"The replica was not ready after {timeout:g} s."
            raise (
                ReplicaError(f"{late} {trouble.cause}", trouble.remedy)
                if trouble
                else ReplicaError(
                    late, "For a large model, raise the setting replica_start_timeout."
                )
            )
        if trouble and trouble not in troubles:
            troubles.add(trouble)
            relay(f"replica: {trouble.cause}")
        report(trouble.cause if trouble else "loading the model")
        time.sleep(0.5)


def wake(world: World, servings: Collection[Serving]) -> str:
    """Wake those that sleep, in the background and not at each other's cost.

    Says what that waits for. A failure is raised once, if it is recent.
    """
    keys, awake = [serving.key for serving in servings], world.ledger.slots.awake()
    waits = [
        _wake_once(world, world.replica_spec(serving), keys)
        for serving in servings
        if not (serving.key in awake and world.runtime.address(serving.key))
    ]
    return next(iter(waits), "it to load")


def _wake_once(world: World, spec: ReplicaSpec, spare: list[str]) -> str:
    with _wakes_lock:
        current = _wakes.get(spec.name)
        if current and current.done():
            del _wakes[spec.name]
            if time.monotonic() - current.failed_at < FAILURE_SECONDS:
                current.result()
        if current is None or current.done():
            current = _wakes[spec.name] = _Wake()
            threading.Thread(target=_wake, args=(world, spec, spare, current), daemon=True).start()
    return current.waiting_for


def _wake(world: World, spec: ReplicaSpec, spare: list[str], progress: _Wake) -> None:
    def still_wanted(_: str) -> None:
        if not world.ledger.claims.claimants(spec.name, Status.DEPLOYED):
            raise Cancelled("The replica is no longer wanted.")

    def waiting(reason: str) -> None:
        still_wanted(reason)
        progress.waiting_for = reason

    try:
        with slot(world, want_of(spec), waiting, spare) as number:
            progress.waiting_for = "it to load"
            started = start(world, spec, number, still_wanted)
            await_ready(world, spec.name, still_wanted, relay=lambda _: None)
            world.ledger.slots.mark(spec.name, Occupant.AWAKE, world.settings.min_awake)
        if started:
            tell(world, spec.name, "The replica has been woken for a request.")
        progress.set_result(None)
    except Cancelled:
        progress.set_result(None)
    except Exception as raised:
        error: PaddockError = explain(raised)
        progress.failed_at = time.monotonic()
        progress.set_exception(error)
        tell(world, spec.name, f"The replica could not be woken: {error}", "ERROR")


def tell(world: World, key: str, entry: str, level: str = "INFO") -> None:
    world.ledger.journal.write(world.ledger.claims.claimants(key), level, entry)
