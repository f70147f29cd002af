"""Replicas in their slots: starting them, waking them, and putting them to sleep."""

import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext

from blocks.hub import Report
from blocks.ledger.locks import give_up
from blocks.replica_client import ReplicaClient
from domain.errors import Cancelled, Conflict, PaddockError, ReplicaError, Unavailable, explain
from domain.lifecycle import Status
from domain.resources import ReplicaSpec, Serving
from domain.slots import Holder, Occupant, Want
from flows.deaths import seconds_until_restart
from flows.world import World

Replicas = dict[str, ReplicaClient]


class _Wake(Future[None]):
    waiting_for = "it to load"


_wakes: dict[str, _Wake] = {}  # those under way in this process, and failed ones not yet reported
_wakes_lock = threading.Lock()


def slot(
    world: World, want: Want, waiting: Report, spare: Collection[str] = ()
) -> AbstractContextManager[int]:
    def put_to_sleep(key: str) -> None:
        world.runtime.stop(key)
        _tell(world, key, f"The replica sleeps, since {want.purpose} needed its slot.")

    return world.ledger.slots.use(want, world.slots[want.gpu_class], waiting, put_to_sleep, spare)


def heavy_turn(world: World, flow: str, waiting: Report) -> AbstractContextManager[None]:
    """One machine does one heavy job at a time. Someone is waiting for `quantize`."""
    if world.on_cluster:
        return nullcontext()
    purpose = f"the machine, which is busy with a {flow} run"
    return world.ledger.locks.hold("heavy", purpose, waiting, priority=int(flow == "quantize"))


def check_room(world: World, replicas: Iterable[Serving | ReplicaSpec]) -> None:
    """Raises unless they can all be awake at once."""
    for gpu_class, count in Counter(each.gpu_class for each in replicas).items():
        if gpu_class not in world.slots:
            raise Conflict(f"The GPU class {gpu_class!r} is gone.", "Resubmit the model.")
        if count > world.slots[gpu_class]:
            raise Conflict(
                f"The blend needs {count} replicas at once, and there are slots for only "
                f"{world.slots[gpu_class]}.",
                "Blend fewer models, or raise the setting slots.",
            )


def want_of(spec: ReplicaSpec) -> Want:
    return Want(name=spec.name, gpu_class=spec.gpu_class, purpose="a replica")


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


def revive(world: World, spec: ReplicaSpec, holder: Holder) -> bool:
    """Restart a slot's replica if it is dead and due. Raises `Cancelled` rather than wait."""
    if (replica := world.replica(spec.name)) and replica.health():
        if holder.occupant is Occupant.LOADING and not holder.users:  # Nobody waited for it.
            world.ledger.slots.mark(spec.name, Occupant.AWAKE)
        return False
    capacity = world.slots[spec.gpu_class]  # If it has just been put to sleep, it evicts nobody.
    with (
        world.ledger.slots.use(want_of(spec), capacity, give_up, give_up) as number,
        world.ledger.locks.hold_if_free(spec.name, "the replica to be restarted"),
    ):
        waits = seconds_until_restart(world, spec.name)
        if waits or not world.ledger.claims.claimants(spec.name, Status.DEPLOYED):
            return False
        if started := world.start_replica(spec, number, lambda _: None):
            world.ledger.slots.mark(spec.name, Occupant.LOADING)
            _tell(world, spec.name, "The replica has been restarted.")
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


@contextmanager
def connected(world: World, servings: Sequence[Serving]) -> Iterator[Replicas]:
    """The replicas, kept from sleep during the block. Never waits: it wakes them and raises."""
    check_room(world, servings)
    specs = [world.replica_spec(serving) for serving in servings]
    with world.ledger.slots.use_if_awake([want_of(spec) for spec in specs]) as awake:
        running = {spec.name: client for spec in specs if (client := world.replica(spec.name))}
        if awake and len(running) == len(specs):
            yield running
            return
    raise Unavailable(
        f"The replica is waking: waiting for {wake(world, servings)}.", "Try again in a moment."
    )


def wake(world: World, servings: Collection[Serving]) -> str:
    """Wake those that sleep, in the background and not at each other's cost.

    Says what that waits for. A failure is raised once.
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
            _tell(world, spec.name, "The replica has been woken for a request.")
        progress.set_result(None)
    except Cancelled:
        progress.set_result(None)
    except Exception as raised:
        error: PaddockError = explain(raised)
        progress.set_exception(error)
        _tell(world, spec.name, f"The replica could not be woken: {error}", "ERROR")


def _tell(world: World, key: str, entry: str, level: str = "INFO") -> None:
    world.ledger.journal.write(world.ledger.claims.claimants(key), level, entry)
