"""The route that shows who holds each slot, and who waits."""

import math

from fastapi import APIRouter

from domain.deployment.gpu_slots import ShownHolder, ShownWaiter, SlotBoard
from domain.submission.lifecycle import Status
from paddock.api.auth import Caller, TheContext

router = APIRouter(tags=["platform"])


@router.get("/slots")
def slots(context: TheContext, caller: Caller) -> SlotBoard:
    """Other developers' submissions stay unnamed."""
    ledger = context.ledger
    by_class = [ledger.slots.of(gpu_class) for gpu_class in context.slots]
    holders = [holder for found, _ in by_class for holder in found]
    waiters = [waiter for _, found in by_class for waiter in found]
    owners = ledger.submissions.owners()

    def claimants(key: str) -> tuple[str, ...]:
        names = ledger.claims.claimants(key)
        return tuple(name for name in names if caller.admin or owners.get(name) == caller.uid)

    hidden = {} if caller.admin else {"users": None}
    held = {holder.name for holder in holders}
    first_waiters = sorted({w.name: w for w in reversed(waiters)}.values(), key=lambda w: w.since)
    memory = sum(capacity.memory for capacity in context.capacities.values())
    return SlotBoard(
        slots=sum(context.slots.values()),
        gpu_classes=context.slots,
        memory=memory if math.isfinite(memory) else None,
        holders=tuple(
            ShownHolder(**dict(h) | hidden, submissions=claimants(h.name)) for h in holders
        ),
        waiters=tuple(ShownWaiter(**dict(w), submissions=claimants(w.name)) for w in first_waiters),
        asleep=tuple(
            each.id
            for each in ledger.submissions.with_status(Status.DEPLOYED)
            if caller.can_access(each) and not {s.key for s in each.planned.replicas} <= held
        ),
    )
