"""Routes for admins: the API's keys."""

from fastapi import APIRouter, Depends
from pydantic import Field

from domain.keys import KeyInfo, NewKey
from domain.submission import Developer
from domain.values import Input
from paddock.api.auth import TheWorld, require_admin

router = APIRouter(prefix="/keys", tags=["keys"], dependencies=[Depends(require_admin)])


class KeyRequest(Input):
    developer_uid: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}$")
    admin: bool = False


@router.post("")
def create_key(request: KeyRequest, world: TheWorld) -> NewKey:
    return world.ledger.api_keys.create(Developer(uid=request.developer_uid, admin=request.admin))


@router.get("")
def list_keys(world: TheWorld) -> list[KeyInfo]:
    return world.ledger.api_keys.all()


@router.post("/{key_id}/revoke")
def revoke_key(key_id: str, world: TheWorld) -> KeyInfo:
    return world.ledger.api_keys.revoke(key_id)
