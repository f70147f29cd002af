"""Asks the Hub for the repo in the submit form."""

from domain.deployment.source import Access
from domain.errors import PaddockError, Unavailable
from domain.submission.spec import Spec
from paddock.console.visitor import Visitor


def hub_problem(visitor: Visitor, spec: Spec) -> PaddockError | None:
    """`Unavailable` if the Hub fails or times out, and another error if it refuses the repo."""
    access = Access(token=spec.hf_auth_token, admin=visitor.require_developer().admin)
    try:
        visitor.context.hub.pin(spec.model_repo, spec.revision, access)
    except Unavailable as error:
        return Unavailable(f"{error.cause.rstrip('.')}.")  # Its remedy is for a failed deployment.
    except PaddockError as error:
        return PaddockError(error.cause, error.remedy.replace("hf_auth_token", "access token"))
    return None
