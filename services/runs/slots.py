"""The machine lock and slots. To avoid deadlock, always take the machine lock first."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext

from blocks.downloads import Report
from domain.deployment.gpu_slots import SlotRequest
from services.context import Context
from services.runs import sleep

MACHINE_LOCK = "machine"
_PRIORITIES = {"quantize": 2, "judge": 1}


def hold_machine(context: Context, flow: str, waiting: Report) -> AbstractContextManager[None]:
    """One machine runs one heavy job at a time. Those that a user waits for go first."""
    if context.on_cluster:
        return nullcontext()
    purpose = f"the machine, which is busy with a {flow} run"
    return context.ledger.locks.hold(MACHINE_LOCK, purpose, waiting, _PRIORITIES.get(flow, 0))


def hold_slot(
    context: Context, request: SlotRequest, waiting: Report, keep_awake: Collection[str] = ()
) -> AbstractContextManager[int]:
    """Wait for a slot and yield its number. Any replica not in `keep_awake` may be evicted."""

    def put_to_sleep(name: str) -> None:
        if failure := sleep.put_to_sleep(context, name, waking=request.name):
            log_to_claimants(context, name, f"vLLM's sleep mode failed: {failure}", "WARNING")
        log_to_claimants(context, name, f"The replica sleeps: {request.purpose} needed its slot.")

    capacity = context.capacities[request.gpu_class]
    return context.ledger.slots.use(request, capacity, waiting, put_to_sleep, keep_awake)


def slot_of_run(run_id: str, flow: str, gpu_class: str, memory: float = 0) -> SlotRequest:
    return SlotRequest(
        name=f"run-{run_id}", gpu_class=gpu_class, purpose=f"a {flow} run", memory=memory
    )


def log_to_claimants(context: Context, key: str, entry: str, level: str = "INFO") -> None:
    context.ledger.logs.write(context.ledger.claims.claimants(key), level, entry)
