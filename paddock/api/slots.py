"""The route that shows who holds each slot, and who waits."""

from fastapi import APIRouter

from domain.lifecycle import Status
from domain.resources import LOCAL_GPU_CLASS
from domain.slots import ShownHolder, ShownWaiter, SlotBoard
from paddock.api.auth import Caller, TheWorld

router = APIRouter(tags=["slots"])


@router.get("/slots")
def slots(world: TheWorld, caller: Caller) -> SlotBoard:
    """Other developers' submissions stay unnamed."""
    ledger = world.ledger
    holders, waiters = ledger.slots.of(LOCAL_GPU_CLASS)
    owners = ledger.submissions.owners()

    def claimants(key: str) -> tuple[str, ...]:
        names = ledger.claims.claimants(key)
        return tuple(name for name in names if caller.admin or owners.get(name) == caller.uid)

    hidden = {} if caller.admin else {"users": None}
    held = {holder.name for holder in holders}
    first_waiters = sorted({w.name: w for w in reversed(waiters)}.values(), key=lambda w: w.since)
    return SlotBoard(
        slots=world.slot_count,
        holders=tuple(
            ShownHolder(**dict(h) | hidden, submissions=claimants(h.name)) for h in holders
        ),
        waiters=tuple(ShownWaiter(**dict(w), submissions=claimants(w.name)) for w in first_waiters),
        asleep=tuple(
            each.id
            for each in ledger.submissions.with_status(Status.DEPLOYED)
            if caller.may_touch(each) and not {s.key for s in each.planned.servings} <= held
        ),
    )
