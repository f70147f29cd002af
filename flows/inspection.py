"""Pins what a submission names, and refuses what cannot work, before any weights are read."""

from ctypes.util import find_library
from typing import Literal

from blocks.hub import Hub
from domain.artifact import ModelFacts
from domain.plan import Part, Plan
from domain.resources import LOCAL_GPU_CLASS
from domain.source import CONFIG, Access, Shapes, Source, check_not_quantized
from domain.spec import Spec
from flows.job import Job

Role = Literal["model", "ranker"]


def make_plan(job: Job, spec: Spec) -> Plan:
    submission = job.submission
    access = job.ledger.submissions.access(submission)
    revision = submission.revision or spec.revision
    source, facts = _inspect(job, spec.model_repo, revision, access, "model")
    facts.check_fits(spec.generation_params)
    asked = spec.quantization
    profile = facts.profile_for(_gpu_bytes(job, spec.gpu)) if asked == "auto" else asked
    model = Part(source=source, facts=facts, profile=profile)

    repo = spec.reward_repo or job.settings.default_reward_repo
    ranker = inspect_ranker(job, repo) if repo else None
    if spec.gpu:
        job.log(f"This platform is one machine, so gpu {spec.gpu!r} only guides `auto`.")
    return Plan(
        model=model,
        ranker=ranker,
        gpu_class=LOCAL_GPU_CLASS,
        formatter=model.formatter(spec.formatter),
        reward_formatter=(ranker or model).formatter(spec.reward_formatter),
    )


def inspect_ranker(job: Job, repo: str) -> Part:
    source, facts = _inspect(job, repo, None, ranker_access(job), "ranker")
    return Part(source=source, facts=facts, profile="ranker")


def ranker_access(job: Job) -> Access:
    """The platform's default ranker is read with the platform's rights."""
    own = getattr(job.submission.spec, "reward_repo", None)
    return job.ledger.submissions.access(job.submission) if own else Access(admin=True)


def examine(hub: Hub, source: Source, shards: dict[str, Shapes], role: Role) -> ModelFacts:
    check_not_quantized(source.repo, hub.read_json(source, CONFIG))
    from gpu import inspection

    shapes = {name: shape for shard in shards.values() for name, shape in shard.items()}
    inspect = inspection.inspect_model if role == "model" else inspection.inspect_ranker
    return inspect(source.repo, hub.folder(source), shapes)


def _gpu_bytes(job: Job, name: str | None) -> float | None:
    """The memory of the GPU class that the spec names, or else of this machine's GPU."""
    if name:
        return job.settings.gpu_classes[name].memory_gb * 1e9
    if not find_library("cuda"):  # Spares a machine without a driver the import of torch.
        return None
    from gpu.device import device, total_memory

    return total_memory(device()) if device().type == "cuda" else None


def _inspect(
    job: Job, repo: str, revision: str | None, access: Access, role: Role
) -> tuple[Source, ModelFacts]:
    """Each submitter's access is checked. What the content is like is found out only once."""
    hub, claims = job.world.hub, job.ledger.claims
    job.report(f"resolving {repo}")
    source = hub.resolve(repo, revision, access)
    claims.claim(job.submission, source.key)
    with job.lock(source.key, "an inspection of the same files"):
        job.audience()
        known = claims.resource(source.key)
        facts = ModelFacts(**known.result) if known and known.result else None
        if facts is None or facts.is_classifier != (role == "ranker"):
            facts = examine(hub, source, hub.preview(source, access), role)
            claims.mark_ready(source.key, facts)
    job.log(
        f"The {role} is {repo} at {source.revision}: "
        f"{facts.architecture}, {facts.num_parameters:,} parameters"
    )
    return source, facts
