"""The board of kept replies. On a public platform, it needs no key."""

from fastapi import APIRouter

from domain.arena.keeps.board import KeepRates
from paddock.api.auth import ContextDep, OptionalDeveloper

router = APIRouter(tags=["leaderboard"])


@router.get("/keep_rates")
def keep_rates(context: ContextDep, caller: OptionalDeveloper) -> KeepRates:
    """Get how often each submission's replies are kept in chats with the model `arena`."""
    return context.ledger.keeps.board()
