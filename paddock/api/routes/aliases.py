"""Routes for aliases, which work wherever a submission id does."""

from fastapi import APIRouter

from domain.submission.alias import Alias
from domain.values import Input, Name
from paddock.api.auth import ContextDep, CurrentDeveloper
from paddock.api.paging import LargePageDep

router = APIRouter(prefix="/aliases", tags=["aliases"])


class AliasRequest(Input):
    submission_id: Name


@router.get("")
def list_aliases(context: ContextDep, caller: CurrentDeveloper, page: LargePageDep) -> list[Alias]:
    """List the aliases of your submissions, by name."""
    return page.slice(context.ledger.aliases.visible_to(caller))


@router.put("/{alias}")
def set_alias(
    alias: str, request: AliasRequest, context: ContextDep, caller: CurrentDeveloper
) -> Alias:
    """Create an alias for one of your submissions, or move one that you have set."""
    target = context.ledger.submissions.get(request.submission_id)
    return context.ledger.aliases.point(alias, target, caller)


@router.delete("/{alias}")
def remove_alias(alias: str, context: ContextDep, caller: CurrentDeveloper) -> Alias:
    """Remove an alias that you have set. Its submission stays as it is."""
    return context.ledger.aliases.remove(alias, caller)
