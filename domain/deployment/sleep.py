"""Which replicas may stay in host memory while they sleep. The others are stopped."""

from collections.abc import Sequence

from domain.deployment.vllm_sizing import CONTEXT_BYTES, WORKING_BYTES
from domain.values import Value

SLEEPERS_SHARE = 0.1  # of a GPU's memory, for what its sleeping replicas keep there
SLEEPER_GPU_BYTES = 1.5e9  # two CUDA contexts, and vLLM's CUDA graphs
MIN_FREE_HOST_BYTES = 4e9  # A sleeper's weights are pinned, so they cannot be swapped out.


class Sleeper(Value):
    name: str
    gpu: str
    host_bytes: float


def leaves_room_for_sleepers(model_bytes: float, gpu_bytes: float) -> bool:
    """`model_bytes` are a replica's weights and its planned KV cache."""
    return model_bytes + CONTEXT_BYTES + WORKING_BYTES <= (1 - SLEEPERS_SHARE) * gpu_bytes


def sleepers_to_stop(
    new: Sleeper,
    sleepers: Sequence[Sleeper],
    waking: str,
    host_budget: float,
    host_available: float,
    gpu_bytes: float,
) -> list[Sleeper]:
    """Make room for `new` by stopping the oldest `sleepers`, or else stop only `new`.

    The replica named `waking` is about to take the slot, so it is never stopped. It keeps its host
    memory. `host_available` includes what `new` already holds.
    """
    host_budget -= _host_bytes([each for each in sleepers if each.name == waking])
    kept = [each for each in sleepers if each.name != waking]
    neighbours = [each for each in kept if each.gpu == new.gpu]
    places = int(SLEEPERS_SHARE * gpu_bytes // SLEEPER_GPU_BYTES)
    if not places:
        return [new]
    stopped = neighbours[: max(0, len(neighbours) + 1 - places)]
    kept = [each for each in kept if each not in stopped]
    while True:
        room = min(
            host_budget - _host_bytes(kept),
            host_available + _host_bytes(stopped) - MIN_FREE_HOST_BYTES,
        )
        if new.host_bytes <= room:
            return stopped
        if not kept:
            return [new]
        stopped.append(kept.pop(0))


def _host_bytes(sleepers: Sequence[Sleeper]) -> float:
    return sum(each.host_bytes for each in sleepers)
