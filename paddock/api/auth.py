"""Who is calling, and what they may touch."""

from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from domain.errors import Forbidden, Unauthenticated
from domain.submission import Developer, Submission
from flows.world import World


async def _world(request: Request) -> World:
    world: World = request.app.state.world
    return world


TheWorld = Annotated[World, Depends(_world)]
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def require_key(world: TheWorld, bearer: _Bearer) -> Developer:
    if bearer is None:
        raise Unauthenticated("No key was given.", "Send the header `Authorization: Bearer KEY`.")
    return world.ledger.api_keys.authenticate(bearer.credentials)


Caller = Annotated[Developer, Depends(require_key)]


def _own(submission_id: str, world: TheWorld, caller: Caller) -> Submission:
    submission = world.ledger.submissions.get(submission_id)
    caller.require_own(submission)
    return submission


Own = Annotated[Submission, Depends(_own)]


def require_admin(caller: Caller) -> None:
    if not caller.admin:
        raise Forbidden("Only an admin may do this.")
