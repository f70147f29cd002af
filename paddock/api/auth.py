"""Who is calling, and what they may touch."""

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


TheContext = Annotated[Context, Depends(_context)]
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


class NoKey(Unauthenticated):
    def __init__(self) -> None:
        super().__init__("No key was given.", "Send the header `Authorization: Bearer KEY`.")


def key_in(request: Request) -> str | None:
    scheme, key = get_authorization_scheme_param(request.headers.get("Authorization"))
    return key if scheme.lower() == "bearer" else request.headers.get("developer_key")


def identify(request: Request, key: str) -> Developer | PaddockError:
    """Whose key it is, or why that is not known. The ledger is asked once a request."""
    known: dict[str, Developer | PaddockError] = request.scope.setdefault("paddock.keys", {})
    if key not in known:
        try:
            known[key] = request.app.state.context.ledger.api_keys.authenticate(key)
        except PaddockError as error:
            known[key] = error
    return known[key]


def _key(bearer: _Bearer) -> str:
    """Never from a cookie, which a browser would send along with another site's request."""
    if bearer is None:
        raise NoKey
    return bearer.credentials


Key = Annotated[str, Depends(_key)]


def require_key(request: Request, key: Key) -> Developer:
    if isinstance(caller := identify(request, key), PaddockError):
        raise caller
    return caller


Caller = Annotated[Developer, Depends(require_key)]


def _reader(
    request: Request,
    context: TheContext,
    bearer: _Bearer,
    developer_key: Annotated[str | None, Header(convert_underscores=False)] = None,
) -> Developer | None:
    """Where the platform is public, no key is needed. A wrong one is refused all the same."""
    if bearer or developer_key or not context.settings.public:
        return require_key(request, developer_key or _key(bearer))
    return None


Reader = Annotated[Developer | None, Depends(_reader)]


def _own(submission_id: str, context: TheContext, caller: Caller) -> Submission:
    submission = context.ledger.submissions.get(submission_id)
    caller.require_access(submission)
    return submission


Own = Annotated[Submission, Depends(_own)]


def require_admin(caller: Caller) -> None:
    if not caller.admin:
        raise Forbidden("Only an admin may do this.")
