"""Submission statuses, the allowed transitions, and what each one releases and starts."""

from datetime import datetime
from enum import StrEnum

from domain.deployment.resources import Kind
from domain.errors import Conflict, PaddockError
from domain.values import Value


class Status(StrEnum):
    PENDING = "pending"
    DEPLOYED = "deployed"
    INACTIVE = "inactive"
    FAILED = "failed"
    TORNDOWN = "torndown"


ALLOWED_FROM = {
    Status.PENDING: (Status.INACTIVE,),
    Status.DEPLOYED: (Status.PENDING,),
    Status.INACTIVE: (Status.DEPLOYED,),
    Status.FAILED: (Status.PENDING,),
    Status.TORNDOWN: (Status.PENDING, Status.DEPLOYED, Status.INACTIVE, Status.FAILED),
}

RELEASES: dict[Status, tuple[Kind, ...]] = {
    Status.PENDING: (),
    Status.DEPLOYED: (),
    Status.INACTIVE: (Kind.REPLICA,),
    Status.FAILED: tuple(Kind),
    Status.TORNDOWN: tuple(Kind),
}

# The flows to run when a submission enters a status.
FLOWS_TO_START = {
    Status.PENDING: ("deploy",),
    Status.DEPLOYED: ("profile", "score"),
    Status.INACTIVE: ("teardown",),
    Status.FAILED: ("teardown",),
    Status.TORNDOWN: ("teardown",),
}


class Transition(Value):
    status: Status
    timestamp: datetime
    actor: str
    reason: str


class Failure(Value):
    stage: str
    cause: str
    remedy: str

    @classmethod
    def of(cls, error: PaddockError, flow: str) -> "Failure":
        return cls(stage=error.stage or flow, cause=error.cause, remedy=error.remedy)

    def as_error(self) -> PaddockError:
        error = PaddockError(self.cause, self.remedy)
        error.stage = self.stage
        return error

    def __str__(self) -> str:
        return f"{self.stage} failed: {self.cause} {self.remedy}".strip()


def check_transition(submission_id: str, old: Status, new: Status) -> None:
    if old in ALLOWED_FROM[new]:
        return
    if old is new:
        raise Conflict(f"{submission_id} is already {new}.")
    final = old in (Status.FAILED, Status.TORNDOWN)
    raise Conflict(
        f"{submission_id} is {old}, and only a submission that is "
        f"{' or '.join(ALLOWED_FROM[new])} can become {new}.",
        "Resubmit it instead." if final else "",
    )
