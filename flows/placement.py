"""Chooses a model's GPU class and quantization profile, where its spec leaves them open."""

from collections.abc import Callable
from ctypes.util import find_library

from domain.artifact import ModelFacts
from domain.gpus import Placement, place
from domain.lifecycle import Status
from domain.plan import Part, Plan
from domain.resources import LOCAL_GPU_CLASS
from domain.spec import Spec
from flows.job import Job


def on_cluster(
    job: Job, spec: Spec, facts: ModelFacts, ranker: Part | None, plan: Callable[[Placement], Plan]
) -> Placement:
    """Among equal classes: where its replica lives already, or else the least crowded."""
    classes = job.settings.gpu_classes
    if spec.gpu_class:
        classes = {spec.gpu_class: classes[spec.gpu_class]}
    live = {
        serving
        for status in (Status.PENDING, Status.DEPLOYED)
        for each in job.ledger.submissions.with_status(status)
        for serving in (each.plan.servings if each.plan else ())
    }

    def cost(option: Placement) -> float:
        if plan(option).serving in live:
            return -1
        neighbours = sum(serving.gpu_class == option.gpu_class for serving in live)
        return neighbours / classes[option.gpu_class].slots

    chosen = place(classes, facts, ranker.facts if ranker else None, spec.quantization, cost)
    job.log(f"It goes to the GPU class {chosen.gpu_class}, as {chosen.profile}.")
    return chosen


def on_one_machine(job: Job, spec: Spec, facts: ModelFacts) -> Placement:
    if spec.gpu_class:
        job.log(f"This platform is one machine, so gpu {spec.gpu!r} only guides `auto`.")
    asked = spec.quantization
    profile = facts.profile_for(_gpu_bytes(job, spec.gpu_class)) if asked == "auto" else asked
    return Placement(LOCAL_GPU_CLASS, profile)


def _gpu_bytes(job: Job, name: str | None) -> float | None:
    """The memory of the GPU class that the spec names, or else of this machine's GPU."""
    if name:
        return job.settings.gpu_classes[name].memory_gb * 1e9
    if not find_library("cuda"):  # Spares a machine without a driver the import of torch.
        return None
    from gpu.device import device, total_memory

    return total_memory(device()) if device().type == "cuda" else None
