"""FastAPI dependencies for the app context, authentication and authorization."""

from typing import Annotated

from fastapi import Depends, Header, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi.security.utils import get_authorization_scheme_param

from domain.errors import Forbidden, PaddockError, Unauthenticated
from domain.submission.submission import Developer, Submission
from services.context import Context


async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


ContextDep = Annotated[Context, Depends(_context)]
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


class MissingKey(Unauthenticated):
    def __init__(self) -> None:
        super().__init__("No key was given.", "Send the header `Authorization: Bearer KEY`.")


def key_from_headers(request: Request) -> str | None:
    scheme, key = get_authorization_scheme_param(request.headers.get("Authorization"))
    return key if scheme.lower() == "bearer" else request.headers.get("developer_key")


def identify(request: Request, key: str) -> Developer | PaddockError:
    """Return the key's developer, or the error from looking it up. Cached per request."""
    cache: dict[str, Developer | PaddockError] = request.scope.setdefault("paddock.keys", {})
    if key not in cache:
        try:
            cache[key] = request.app.state.context.ledger.api_keys.authenticate(key)
        except PaddockError as error:
            cache[key] = error
    return cache[key]


def _bearer_key(bearer: _Bearer) -> str:
    """The API never accepts cookies, so it is not open to cross-site request forgery."""
    if bearer is None:
        raise MissingKey
    return bearer.credentials


ApiKey = Annotated[str, Depends(_bearer_key)]


def require_key(request: Request, key: ApiKey) -> Developer:
    caller = identify(request, key)
    if isinstance(caller, PaddockError):
        raise caller
    return caller


CurrentDeveloper = Annotated[Developer, Depends(require_key)]


def _optional_developer(
    request: Request,
    context: ContextDep,
    bearer: _Bearer,
    developer_key: Annotated[str | None, Header(convert_underscores=False)] = None,
) -> Developer | None:
    """A public platform needs no key, but still rejects an invalid one."""
    if bearer or developer_key or not context.settings.public:
        return require_key(request, developer_key or _bearer_key(bearer))
    return None


OptionalDeveloper = Annotated[Developer | None, Depends(_optional_developer)]


def _owned_submission(
    submission_id: str, context: ContextDep, caller: CurrentDeveloper
) -> Submission:
    submission = context.ledger.submissions.get(submission_id)
    caller.require_access(submission)
    return submission


OwnedSubmission = Annotated[Submission, Depends(_owned_submission)]


def require_admin(caller: CurrentDeveloper) -> None:
    if not caller.admin:
        raise Forbidden("Only an admin may do this.")
