"""How the built-in engine divides a GPU's memory between weights and KV cache."""

from enum import StrEnum
from typing import NamedTuple

from domain.deployment.artifact import USABLE_SHARE

PREFIX_CACHE_SHARE = 0.05  # of the device's memory
_INT4_KERNEL = (8, 0)  # the first compute capability that each runs on
_FP8_KERNEL = (8, 9)


class Gpu(NamedTuple):
    free: int  # bytes, after whatever is already loaded, such as a ranker
    total: int
    capability: tuple[int, int]

    @property
    def usable(self) -> float:
        """The free bytes that are not reserved for activations."""
        return max(0, self.free - (1 - USABLE_SHARE) * self.total)


class WeightLayout(StrEnum):
    """How quantized weights are held. Each value is what the replica's log says."""

    BF16 = "dequantized once, to bf16"
    KERNELS = "kept quantized, for torch's quantized kernels"
    UNPACKING = (
        "dequantized at each step, which is slow: "
        "they do not fit as bf16, and torch has no kernel for them on this GPU"
    )


class CachePlan(NamedTuple):
    tokens: int  # that the running requests may hold
    prefix_bytes: int  # for the prompts of finished requests


def choose_layout(gpu: Gpu, is_fp8: bool, bf16_bytes: int, cache_bytes: int) -> WeightLayout:
    """`bf16_bytes` is the whole model's size once dequantized."""
    if is_fp8 and gpu.capability >= _FP8_KERNEL:
        return WeightLayout.KERNELS  # bf16 would need the same rounding, and twice the memory.
    if bf16_bytes + cache_bytes + PREFIX_CACHE_SHARE * gpu.total <= gpu.usable:
        return WeightLayout.BF16
    if not is_fp8 and gpu.capability >= _INT4_KERNEL:
        return WeightLayout.KERNELS
    return WeightLayout.UNPACKING


def plan_cache(gpu: Gpu, bytes_per_token: int, planned_tokens: int) -> CachePlan:
    """Divide what the loaded weights leave. The planned tokens come before the prefix cache."""
    spare = max(0, gpu.usable - planned_tokens * bytes_per_token)
    prefix_bytes = int(min(spare, PREFIX_CACHE_SHARE * gpu.total))
    return CachePlan(int(gpu.usable - prefix_bytes) // bytes_per_token, prefix_bytes)
