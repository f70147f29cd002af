"""Frees a replica's slot. On one machine, vLLM stays in host memory if there is room."""

import psutil

from blocks.host import machine
from domain.deployment.resources import LOCAL_GPU_CLASS, ReplicaSpec
from domain.deployment.sleep import Sleeper, sleepers_to_stop
from domain.errors import PaddockError
from services.context import Context


def put_to_sleep(context: Context, name: str, waking: str) -> str:
    """Free the slot for `waking`. Returns why sleep mode failed, if it did."""
    try:
        if context.uses_sleep_mode and _suspend(context, name, waking):
            return ""
        failure = ""
    except PaddockError as error:
        failure = error.cause
    context.runtime.stop(name)
    return failure


def resume(context: Context, spec: ReplicaSpec, slot: int) -> bool:
    """Wake the replica if it is in host memory, and was on this slot's GPU. Hold its lock."""
    if not (spec.sleep_mode and context.child_runtime.reactivate(spec, slot)):
        return False
    try:
        if replica := context.replica(spec.name):
            replica.wake()
            return True
    except PaddockError as error:  # Another program may have taken its memory meanwhile.
        claimants = context.ledger.claims.claimants(spec.name)
        entry = f"The replica did not wake from host memory, so it is restarted: {error.cause}"
        context.ledger.logs.write(claimants, "WARNING", entry)
    context.runtime.stop(spec.name)
    return False


def _suspend(context: Context, name: str, waking: str) -> bool:
    runtime = context.child_runtime
    holders, _ = context.ledger.slots.of(LOCAL_GPU_CLASS)
    slot = next((holder.number for holder in holders if holder.name == name), None)
    replica = context.replica(name)
    health = replica.health() if replica else None
    if slot is None or replica is None or health is None or health.sleep_memory is None:
        return False
    gpu = machine.visible_gpus()[machine.gpu_index(slot)]
    sleeper = Sleeper(name=name, gpu=gpu.id, host_bytes=health.sleep_memory.needed)
    budget_gb = context.settings.sleep_memory_gb
    stopped = sleepers_to_stop(
        sleeper,
        runtime.sleepers(),
        waking,
        host_budget=budget_gb * 1e9 if budget_gb else machine.memory() / 2,
        host_available=psutil.virtual_memory().available + health.sleep_memory.held,
        gpu_bytes=gpu.memory or 0,
    )
    if sleeper in stopped:
        return False
    for each in stopped:
        runtime.stop_if_asleep(each.name)
    runtime.set_aside(sleeper)
    replica.sleep()
    return True
