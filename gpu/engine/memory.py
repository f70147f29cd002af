"""Measures the GPU's free memory, and plans the built-in engine's weights and KV cache in it."""

import logging

import torch
from transformers import PreTrainedConfig

from domain.deployment.gpu_memory import CachePlan, Gpu, WeightLayout, choose_layout, plan_cache
from gpu.device import release_freed_memory
from gpu.model.cache_size import cache_bytes_per_token
from gpu.model.lazy_model import LazyModel

log = logging.getLogger("replica")


def measure_gpu(device: torch.device) -> Gpu | None:
    if device.type != "cuda":
        return None
    release_freed_memory()
    free, total = torch.cuda.mem_get_info(device)
    own = int(total * torch.cuda.get_per_process_memory_fraction())  # less if slots share the GPU
    free = min(free, own - torch.cuda.memory_reserved(device))
    return Gpu(free, own, torch.cuda.get_device_capability(device))


def limit_gpu_memory(share: float) -> None:
    if share < 1 and torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(share)


def token_bytes(config: PreTrainedConfig) -> int:
    """The unit of the cache's budget. A model with only recurrent states counts in bytes."""
    return max(1, cache_bytes_per_token(config))


def weight_layout(lazy: LazyModel, cache_tokens: int) -> WeightLayout | None:
    """None on a CPU."""
    gpu = measure_gpu(lazy.device)
    if gpu is None:
        return None
    if not lazy.bits:
        return WeightLayout.BF16
    bf16_bytes = 2 * sum(parameter.numel() for parameter in lazy.model.parameters())
    cache_bytes = cache_tokens * token_bytes(lazy.model.config)
    layout = choose_layout(gpu, lazy.is_fp8, bf16_bytes, cache_bytes)
    log.info(
        "The weights are %s. As bf16 they need %.3g GB, beside %.3g GB of KV cache. "
        "%.3g of the GPU's %.3g GB are free.",
        layout,
        *(size / 1e9 for size in (bf16_bytes, cache_bytes, gpu.free, gpu.total)),
    )
    return layout


def cache_plan(device: torch.device, bytes_per_token: int, cache_tokens: int) -> CachePlan | None:
    """Call it once the weights are loaded. None on a CPU."""
    gpu = measure_gpu(device)
    if gpu is None:
        return None
    plan = plan_cache(gpu, bytes_per_token, cache_tokens)
    if plan.tokens < cache_tokens:
        log.warning(
            "The GPU has room for %d tokens of KV cache, not the planned %d. Fewer requests run "
            "at once, and a longer one may fail. Use a smaller quantization, or free the GPU.",
            plan.tokens,
            cache_tokens,
        )
    else:
        log.info("The KV cache may take %.3g GB.", plan.tokens * bytes_per_token / 1e9)
    return plan
