"""Routes for keys: admins manage them, and anyone can turn their own into a sign-in link."""

from fastapi import APIRouter, Depends
from pydantic import Field

from domain.keys import KeyInfo, NewKey, SignInLink
from domain.submission.submission import Developer
from domain.values import Input
from paddock.api.auth import Key, TheContext, require_admin
from paddock.api.paging import LongPage

router = APIRouter(tags=["keys"])

_ADMINS = [Depends(require_admin)]


class KeyRequest(Input):
    developer_uid: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}$")
    admin: bool = False


@router.post("/keys", dependencies=_ADMINS)
def create_key(request: KeyRequest, context: TheContext) -> NewKey:
    return context.ledger.api_keys.create(Developer(uid=request.developer_uid, admin=request.admin))


@router.get("/keys", dependencies=_ADMINS)
def list_keys(context: TheContext, page: LongPage) -> list[KeyInfo]:
    return page.of(context.ledger.api_keys.all())


@router.post("/keys/{key_id}/revoke", dependencies=_ADMINS)
def revoke_key(key_id: str, context: TheContext) -> KeyInfo:
    return context.ledger.api_keys.revoke(key_id)


@router.post("/sign-in-links")
def sign_in_link(context: TheContext, key: Key) -> SignInLink:
    """It signs a browser in to the console with this key's rights: once, and within an hour."""
    return SignInLink(path=f"/sign-in?token={context.ledger.sessions.make_link(key)}")
