"""Gathers a submission's record from the ledger."""

from domain.record import Record
from domain.record_rules import make_record
from flows.world import World


def record_of(world: World, submission_id: str) -> Record:
    ledger = world.ledger
    # Runs first: a record whose runs have ended then holds all that they stored.
    runs = ledger.journal.runs(submission_id)
    return make_record(
        ledger.submissions.get(submission_id),
        world.settings.standards,
        ledger.submissions.history(submission_id),
        runs,
        ledger.journal.stages(submission_id),
        ledger.boards.standings([submission_id]).get(submission_id),
    )
