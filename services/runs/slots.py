"""Waiting for hardware. Lock order: the machine lock, then a slot, or they can deadlock."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext

from blocks.downloads import Report
from domain.deployment.gpu_slots import SlotRequest
from services.context import Context

MACHINE_LOCK = "machine"


def hold_machine(context: Context, flow: str, waiting: Report) -> AbstractContextManager[None]:
    """One machine runs one heavy job at a time. `quantize` goes first: a user is waiting."""
    if context.on_cluster:
        return nullcontext()
    purpose = f"the machine, which is busy with a {flow} run"
    priority = 1 if flow == "quantize" else 0
    return context.ledger.locks.hold(MACHINE_LOCK, purpose, waiting, priority)


def hold_slot(
    context: Context, request: SlotRequest, waiting: Report, spare: Collection[str] = ()
) -> AbstractContextManager[int]:
    """Wait for a slot and yield its number. It may evict any idle replica but those in `spare`."""

    def put_to_sleep(name: str) -> None:
        context.runtime.stop(name)
        log_to_claimants(context, name, f"The replica sleeps: {request.purpose} needed its slot.")

    capacity = context.capacities[request.gpu_class]
    return context.ledger.slots.use(request, capacity, waiting, put_to_sleep, spare)


def slot_of_run(run_id: str, flow: str, gpu_class: str, memory: float = 0) -> SlotRequest:
    return SlotRequest(
        name=f"run-{run_id}", gpu_class=gpu_class, purpose=f"a {flow} run", memory=memory
    )


def log_to_claimants(context: Context, key: str, entry: str, level: str = "INFO") -> None:
    context.ledger.logs.write(context.ledger.claims.claimants(key), level, entry)
