"""The route that shows what is using each slot and what is waiting for one."""

import math

from fastapi import APIRouter

from domain.deployment.gpu_slots import ShownHolder, ShownWaiter, SlotBoard
from domain.submission.lifecycle import Status
from paddock.api.auth import ContextDep, CurrentDeveloper

router = APIRouter(tags=["platform"])


@router.get("/slots")
def slots(context: ContextDep, caller: CurrentDeveloper) -> SlotBoard:
    """Show what is using or waiting for each slot. Other developers' submission ids are hidden."""
    ledger = context.ledger
    owners = ledger.submissions.owners()

    def visible_submissions(key: str) -> tuple[str, ...]:
        ids = ledger.claims.claimants(key)
        return tuple(each for each in ids if caller.admin or owners.get(each) == caller.uid)

    hidden_fields = {} if caller.admin else {"users": None}
    holders = []
    waiters: dict[str, ShownWaiter] = {}
    for gpu_class in context.slots:
        class_holders, class_waiters = ledger.slots.of(gpu_class)
        for holder in class_holders:
            fields = dict(holder) | hidden_fields
            holders.append(ShownHolder(**fields, submissions=visible_submissions(holder.name)))
        for waiter in class_waiters:
            if waiter.name not in waiters:  # Several requests can wait for the same replica.
                submissions = visible_submissions(waiter.name)
                waiters[waiter.name] = ShownWaiter(**dict(waiter), submissions=submissions)

    held = {holder.name for holder in holders}
    asleep = []
    for submission in ledger.submissions.with_status(Status.DEPLOYED):
        if not caller.can_access(submission):
            continue
        if any(replica.key not in held for replica in submission.planned.replicas):
            asleep.append(submission.id)

    memory = sum(capacity.memory for capacity in context.capacities.values())
    return SlotBoard(
        slots=sum(context.slots.values()),
        gpu_classes=context.slots,
        memory=memory if math.isfinite(memory) else None,
        holders=tuple(holders),
        waiters=tuple(sorted(waiters.values(), key=lambda waiter: waiter.since)),
        asleep=tuple(asleep),
    )
