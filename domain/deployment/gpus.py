"""GPU classes, and how a model is assigned to one."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from pydantic import Field, PositiveFloat

from domain.deployment.artifact import ModelFacts
from domain.deployment.kv_cache import CACHE_TOKENS, SHORTEN
from domain.deployment.resources import Quantization, describe_quantization
from domain.errors import UnusableModel
from domain.values import Input

GPU_RESOURCE = "nvidia.com/gpu"
PRODUCT_LABEL = "nvidia.com/gpu.product"  # set by NVIDIA's GPU feature discovery


class GpuClass(Input):
    name: str
    memory_gb: PositiveFloat
    slots: int = Field(default=1, ge=1, description="How many such GPUs Paddock may use.")
    node_selector: dict[str, str] = Field(default_factory=dict)
    taints: tuple[str, ...] = Field(default=(GPU_RESOURCE,), description="Keys to tolerate.")
    cpus: PositiveFloat = 4
    host_memory_gb: PositiveFloat = 32
    runtime_class: str | None = Field(
        default=None,
        pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$",
        description="The pods' runtimeClassName, if NVIDIA's runtime is not the nodes' default.",
    )

    @property
    def selector(self) -> dict[str, str]:
        return self.node_selector or {PRODUCT_LABEL: self.name.replace(" ", "-")}


class Placement(NamedTuple):
    gpu_class: str
    quantization: Quantization


def place(
    classes: Mapping[str, GpuClass],
    model: ModelFacts,
    ranker: ModelFacts | None,
    requested: Quantization | Literal["auto"],
    cost: Callable[[Placement], float],
    cache_tokens: int = CACHE_TOKENS,
) -> Placement:
    """Choose the mildest quantization that fits anywhere, on the smallest and cheapest class."""
    candidates: tuple[Quantization, ...] = ("s0", "q4") if requested == "auto" else (requested,)
    ranker_bytes = ranker.weight_bytes("none") if ranker else 0
    for quantization in candidates:
        needed = model.gpu_bytes(quantization, cache_tokens) + ranker_bytes
        fitting = [name for name, each in classes.items() if needed <= each.memory_gb * 1e9]
        if fitting:
            options = (Placement(name, quantization) for name in fitting)
            return min(options, key=lambda each: (classes[each.gpu_class].memory_gb, cost(each)))
    sizes = ", ".join(f"{name} has {each.memory_gb:g} GB" for name, each in classes.items())
    largest = max(each.memory_gb for each in classes.values()) * 1e9
    if model.gpu_bytes(quantization) + ranker_bytes <= largest:
        remedy = f"Its KV cache must hold {cache_tokens:,} tokens. {SHORTEN}"
    elif quantization == "q4":
        remedy = "Submit a smaller model."
    else:
        remedy = f"Resubmit with quantization {describe_quantization('q4')}."
    raise UnusableModel(
        f"With quantization {describe_quantization(quantization)}, "
        f"the model needs {needed / 1e9:.3g} GB of GPU memory, and {sizes}.",
        remedy,
    )
