"""Plans a blend, and makes its members' models its own."""

from domain.chat.formatter import Formatter
from domain.errors import Conflict
from domain.submission.blend import BlendSpec, RewardBlendSpec
from domain.submission.plan import BlendPlan
from services.runs.run import Job
from services.submissions.planning import inspect_ranker


def plan_blend(job: Job, spec: BlendSpec) -> BlendPlan:
    members = tuple(job.ledger.submissions.get(name).single for name in spec.submissions)
    ranker, formatter = None, members[0].plan.reward_formatter
    if isinstance(spec, RewardBlendSpec) and spec.reward_repo:
        ranker = inspect_ranker(job, spec.reward_repo)
        formatter = ranker.formatter(spec.reward_formatter)
    elif isinstance(spec, RewardBlendSpec) and spec.reward_formatter != Formatter():
        first = members[0].plan
        formatter = (first.ranker or first.model).formatter(spec.reward_formatter)
    return BlendPlan(members=members, asked=spec.asked, ranker=ranker, reward_formatter=formatter)


def adopt(job: Job, plan: BlendPlan) -> None:
    """Claim the members' artifacts, so that the blend goes on when a member is torn down."""
    for member in plan.members:
        serving = member.plan.replica
        for key in filter(None, (serving.model, serving.ranker)):
            job.ledger.claims.claim(job.submission, key)
            with job.lock(key, "work on a member's model"):
                if not job.context.store.manifest(key):
                    raise Conflict(
                        f"The member {member.submission_id} has been torn down.",
                        "Resubmit it, and blend the new submission.",
                    )
                job.ledger.claims.mark_ready(key)
