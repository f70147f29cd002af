"""Kept and discarded replies as preference data."""

from collections.abc import Iterator

from domain.arena.keeps.turn import KeptPreference
from domain.chat.formatter import Formatter
from domain.submission.submission import Developer
from services.context import Context


def kept_pairs(
    context: Context, reader: Developer, formatter: Formatter, submission_id: str | None = None
) -> Iterator[KeptPreference]:
    """Those of the chats that came through the reader's keys. An admin reads all."""
    ledger = context.ledger
    owners = ledger.submissions.owners() if context.settings.ignore_own_votes else {}
    for turn in ledger.keeps.compared(None if reader.admin else reader.uid):
        for pair in turn.preferences(formatter):
            authors = (pair.chosen_submission, pair.rejected_submission)
            is_own = turn.developer_uid in map(owners.get, authors)
            if not is_own and submission_id in (None, *authors):
                yield pair
