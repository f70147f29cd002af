"""Routes for managing API keys and creating sign-in links."""

from fastapi import APIRouter, Depends
from pydantic import Field

from domain.keys import KeyInfo, NewKey, SignInLink
from domain.submission.submission import Developer
from domain.values import Input
from paddock.api.auth import ApiKey, ContextDep, require_admin
from paddock.api.paging import LargePageDep

router = APIRouter(tags=["keys"])

_ADMIN_ONLY = [Depends(require_admin)]


class KeyRequest(Input):
    developer_uid: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}$")
    admin: bool = False


@router.post("/keys", dependencies=_ADMIN_ONLY)
def create_key(request: KeyRequest, context: ContextDep) -> NewKey:
    """Create a key. Its secret is returned only once. Admins only."""
    return context.ledger.api_keys.create(Developer(uid=request.developer_uid, admin=request.admin))


@router.get("/keys", dependencies=_ADMIN_ONLY)
def list_keys(context: ContextDep, page: LargePageDep) -> list[KeyInfo]:
    """List the keys, without their secrets. Admins only."""
    return page.slice(context.ledger.api_keys.all())


@router.post("/keys/{key_id}/revoke", dependencies=_ADMIN_ONLY)
def revoke_key(key_id: str, context: ContextDep) -> KeyInfo:
    """Revoke a key. Admins only."""
    return context.ledger.api_keys.revoke(key_id)


@router.post("/sign-in-links")
def sign_in_link(context: ContextDep, key: ApiKey) -> SignInLink:
    """Create a single-use link, valid for an hour, that signs in to the console with this key."""
    return SignInLink(path=f"/sign-in?token={context.ledger.sessions.make_link(key)}")
