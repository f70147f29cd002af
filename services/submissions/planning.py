"""Pins what a submission names, and refuses what cannot work, before any weights are read."""

from contextlib import ExitStack
from typing import Literal

from blocks.hub_errors import blame_setting
from domain.deployment.artifact import ModelFacts
from domain.deployment.gpus import Placement
from domain.deployment.source import Access, Source
from domain.submission.plan import Part, Plan
from domain.submission.spec import Spec
from services.evaluation.reward_models import default_ranker, trained_part
from services.runs.run import Job
from services.submissions.placement import check_machine_holds, on_cluster, on_one_machine
from services.submissions.sources import Layout, prepare_layout, resolve_base

Role = Literal["model", "ranker"]


def make_plan(job: Job, spec: Spec) -> Plan:
    submission = job.submission
    access = job.ledger.submissions.access(submission)
    revision = submission.revision or spec.revision
    source = _claim(job, spec.model_repo, revision, access)
    if base := resolve_base(job.context.hub, source, spec, access):
        job.ledger.claims.claim(submission, base.key)
    facts = _facts(job, source, base, access, "model")
    facts.check_size(job.settings.max_model_billions)
    facts.check_fits(spec.generation_params)
    repo = spec.reward_repo or default_ranker(job.context)
    with blame_setting(ranker_setting(job)):
        ranker = inspect_ranker(job, repo) if repo else None

    def plan_for(placement: Placement) -> Plan:
        model = Part(source=source, facts=facts, quantization=placement.quantization, base=base)
        return Plan(
            model=model,
            ranker=ranker,
            gpu_class=placement.gpu_class,
            formatter=model.formatter(spec.formatter),
            reward_formatter=(ranker or model).formatter(spec.reward_formatter),
        )

    if job.context.on_cluster:
        return plan_for(on_cluster(job, spec, facts, ranker, plan_for))
    plan = plan_for(on_one_machine(job, spec, facts))
    check_machine_holds(job.context, plan)
    return plan


def inspect_ranker(job: Job, repo: str) -> Part:
    if trained := trained_part(job.context, repo):
        return trained
    source = _claim(job, repo, None, ranker_access(job))
    facts = _facts(job, source, None, ranker_access(job), "ranker")
    facts.check_size(job.settings.max_model_billions)
    return Part(source=source, facts=facts, quantization="ranker")


def ranker_access(job: Job) -> Access:
    """The platform's default ranker is read with the platform's rights."""
    if ranker_setting(job):
        return Access(admin=True)
    return job.ledger.submissions.access(job.submission)


def ranker_setting(job: Job) -> str | None:
    """The setting that names its ranker, unless its spec does."""
    return None if getattr(job.submission.spec, "reward_repo", None) else "default_reward_repo"


def examine(source: Source, layout: Layout, role: Role) -> ModelFacts:
    from gpu.model import inspection

    inspect = inspection.inspect_model if role == "model" else inspection.inspect_ranker
    return inspect(source.repo, layout.folder, layout.shapes)


def _claim(job: Job, repo: str, revision: str | None, access: Access) -> Source:
    """Each submitter's access is checked, whatever is known of the content."""
    job.report(f"resolving {repo}")
    source = job.context.hub.resolve(repo, revision, access)
    job.ledger.claims.claim(job.submission, source.key)
    return source


def _facts(job: Job, source: Source, base: Source | None, access: Access, role: Role) -> ModelFacts:
    """What the content is like is found out only once."""
    claims, base_key = job.ledger.claims, base and base.key
    with ExitStack() as locks:
        for each in filter(None, (source, base)):
            locks.enter_context(job.lock(each.key, "an inspection of the same files"))
        job.audience()
        known = claims.resource(source.key)
        facts = ModelFacts(**known.result) if known and known.result else None
        if facts is None or (facts.is_classifier, facts.base_key) != (role == "ranker", base_key):
            facts = examine(source, prepare_layout(job.context.hub, source, base, access), role)
            facts = facts.model_copy(update={"base_key": base_key})
            claims.mark_ready(source.key, facts)
    merged = f", merged into {base.repo} at {base.revision}" if base else ""
    job.log(
        f"The {role} is {source.repo} at {source.revision}{merged}: "
        f"{facts.architecture}, {facts.num_parameters:,} parameters"
    )
    return facts
