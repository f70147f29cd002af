"""A submission as stored in the ledger, with its runs, stages and log lines."""

from collections.abc import Iterable
from datetime import datetime
from enum import StrEnum

from pydantic import Field

from domain.arena.standing import Retirement
from domain.deployment.artifact import Fidelity
from domain.deployment.latency import Profile, StressCheck
from domain.errors import Conflict, Forbidden
from domain.submission.blend import BlendSpec, RewardBlendSpec
from domain.submission.defect_rates import DefectRates
from domain.submission.endpoint import EndpointPlan, EndpointSpec
from domain.submission.friendliness import Score, Share
from domain.submission.lifecycle import FLOWS_TO_START, Failure, Status
from domain.submission.plan import BlendPlan, Member, Plan
from domain.submission.spec import EVALUATIONS, Spec
from domain.values import Timestamp, Value

AnySpec = Spec | BlendSpec | RewardBlendSpec | EndpointSpec


class Developer(Value):
    uid: str
    admin: bool = False

    def can_access(self, submission: "Submission") -> bool:
        return self.admin or submission.developer.uid == self.uid

    def require_access(self, submission: "Submission") -> None:
        if not self.can_access(submission):
            raise Forbidden(f"{submission.id} belongs to another developer.")


ADMIN = Developer(uid="admin", admin=True)


class Submission(Value):
    id: str
    developer: Developer
    timestamp: datetime
    spec: AnySpec = Field(union_mode="left_to_right")  # Failed matches are slow.
    status: Status
    attempt: int  # the deployment number, which lets the ledger ignore stale runs
    revision: str | None = None
    plan: Plan | BlendPlan | None = None
    fidelity: Fidelity | None = None
    stress_check: StressCheck | None = None
    profile: Profile | None = None
    other_profiles: dict[str, Profile] | None = None  # on GPU classes other than its own
    endpoint_profile: Profile | None = None  # apart, since it says nothing about a GPU
    score: Score | None = None
    defects: DefectRates | None = None
    failure: Failure | None = None
    pinned: bool = False
    retirement: Retirement | None = None  # the latest, which a redeploy may have undone

    @property
    def name(self) -> str:
        return self.spec.model_name or self.id

    @property
    def is_blend(self) -> bool:
        return isinstance(self.spec, BlendSpec)

    @property
    def is_endpoint(self) -> bool:
        return isinstance(self.spec, EndpointSpec)

    @property
    def endpoint(self) -> EndpointSpec:
        assert isinstance(self.spec, EndpointSpec), f"{self.id} is not an endpoint"
        return self.spec

    @property
    def possible_evaluations(self) -> list[str]:
        """What `paddock evaluate` runs. A blend has no replica of its own to profile."""
        return [flow for flow in EVALUATIONS if not (self.is_blend and flow == "profile")]

    @property
    def due_flows(self) -> list[str]:
        """The flows to run in this status, without the evaluations that the spec skips."""
        wanted = set(self.possible_evaluations) & set(self.spec.evaluations)
        flows = FLOWS_TO_START[self.status]
        return [flow for flow in flows if flow in wanted or flow not in EVALUATIONS]

    def needs_score(self, floor: float | None) -> bool:
        """Whether it stays out of the arena, because skipping `score` would evade the `floor`."""
        return floor is not None and self.score is None and "score" not in self.spec.evaluations

    @property
    def retired(self) -> Retirement | None:
        if self.retirement and self.retirement.attempt == self.attempt:
            return self.retirement
        return None

    @property
    def planned(self) -> Plan | BlendPlan | EndpointPlan:
        if self.is_endpoint:
            return EndpointPlan()
        if self.plan is None:
            raise Conflict(f"{self.id} has not passed inspection.")
        return self.plan

    @property
    def single(self) -> Member:
        plan, spec = self.planned, self.spec
        if isinstance(plan, Plan) and isinstance(spec, Spec):
            return Member(submission_id=self.id, plan=plan, params=spec.generation_params)
        if self.is_endpoint:
            raise Conflict(f"{self.id} is an endpoint: Paddock has neither its model nor its GPU.")
        raise Conflict(f"{self.id} is a blend.", "Name its members instead.")

    @property
    def output_tokens(self) -> set[int]:
        """Its `max_output_tokens`, or for a blend, those of all its members."""
        if isinstance(self.spec, Spec):
            return {self.spec.generation_params.max_output_tokens}
        if isinstance(self.spec, EndpointSpec):  # Its reply can use the budget for thinking too.
            params = self.spec.generation_params
            return {params.max_output_tokens + params.thinking_tokens}
        members = self.plan.members if isinstance(self.plan, BlendPlan) else ()
        return {member.params.max_output_tokens for member in members}

    def share_below(self, floor: float | None, method: str | None) -> Share | None:
        """Its family-friendly share, if measured by `method` and significantly below `floor`."""
        share = self.score.overall if self.score and self.score.method == method else None
        return share if floor and share and share.high < floor else None

    def run_name(self, flow: str, gpu_class: str | None) -> str:
        """A profile on another GPU class is a separate run, named like `profile@a6000`."""
        own_class = self.plan.gpu_class if isinstance(self.plan, Plan) else None
        if flow == "profile" and not self.is_endpoint and gpu_class not in (None, own_class):
            return f"{flow}@{gpu_class}"
        return flow

    def require_deployed(self) -> None:
        remedies = {Status.PENDING: "Wait until it is deployed.", Status.INACTIVE: "Redeploy it."}
        if self.status is not Status.DEPLOYED:
            raise Conflict(
                f"{self.id} is {self.status}.", remedies.get(self.status, "Resubmit it.")
            )


def model_families(submissions: Iterable[Submission]) -> dict[str, str]:
    """By id, the repo or endpoint model that each is a variant of. A blend has none."""
    return {
        each.id: each.spec.model if isinstance(each.spec, EndpointSpec) else each.spec.model_repo
        for each in submissions
        if not isinstance(each.spec, BlendSpec)
    }


class Outcome(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def open(self) -> bool:
        return self in (Outcome.QUEUED, Outcome.RUNNING)


class Run(Value):
    """The latest run of one flow for one submission."""

    flow: str
    outcome: Outcome
    prefect_run_id: str | None = None
    restarts: int = 0  # after it or its replica was killed
    due: Timestamp | None = None  # when it should start, while it is queued
    failure: Failure | None = None


class Stage(Value):
    flow: str
    name: str
    outcome: Outcome
    started: datetime
    seconds: float | None = None
    detail: str = ""  # what it is doing or waiting for


class LogLine(Value):
    number: int
    timestamp: Timestamp
    level: str
    entry: str
