"""Imports a file of votes into the ledger, all or nothing."""

import re
from collections.abc import Sequence

from domain.arena.votes import Imported
from domain.errors import InvalidInput
from domain.formats.votes.file import read_votes
from domain.values import counted, suggest
from services.context import Context

MAX_NAME_CHARACTERS = 200

_LIKE_AN_ID = re.compile(r"[a-z0-9_-]+_v\d+", re.IGNORECASE)


def import_votes(context: Context, content: bytes, name: str, cluster: str | None) -> Imported:
    file = read_votes(content, name, cluster)
    ids = context.ledger.submissions.owners()
    outside = sorted(file.first_places.keys() - ids.keys())
    # A mistyped id would be rated as a model, and a later submission could inherit its votes.
    if model := next(filter(_LIKE_AN_ID.fullmatch, outside), None):
        hint = suggest(model, ids) if ids else ""
        raise InvalidInput(
            f"{name}, {file.first_places[model]}: there is no submission {model!r}"
            + (f" ({hint})." if hint.startswith("did") else "."),
            "Correct it, or give an external model a name that does not end in _vN.",
        )
    added = context.ledger.imports.add(file, name.replace("\0", "")[-MAX_NAME_CHARACTERS:])
    return Imported(
        added=added,
        known=len(file.votes) - added,
        against_itself=file.against_itself,
        outside=tuple(outside),
        warnings=_length_warnings(file.length_errors),
    )


def _length_warnings(errors: Sequence[str]) -> tuple[str, ...]:
    if not errors:
        return ()
    return (
        f"The length-controlled ratings leave out {counted(len(errors), 'vote')} with unreadable "
        f"lengths. The first: {errors[0]}",
    )
