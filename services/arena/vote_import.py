"""Takes a file of votes into the ledger, whole or not at all."""

import re

from domain.arena.votes import Imported
from domain.errors import InvalidInput
from domain.formats.vote_file import read_votes
from domain.values import suggest
from services.context import Context

_LIKE_AN_ID = re.compile(r"[a-z0-9_-]+_v\d+", re.IGNORECASE)


def import_votes(context: Context, content: bytes, name: str, cluster: str | None) -> Imported:
    file, ids = read_votes(content, name, cluster), context.ledger.submissions.owners()
    outside = sorted(file.first_lines.keys() - ids.keys())
    # A slip of the pen would become a rival, and a later submission would inherit its votes.
    for model in filter(_LIKE_AN_ID.fullmatch, outside):
        hint = suggest(model, ids) if ids else ""
        raise InvalidInput(
            f"{name}, line {file.first_lines[model]}: there is no submission {model!r}"
            + (f" ({hint})." if hint.startswith("did") else "."),
            "Correct it, or give a model from elsewhere a name that does not end in _vN.",
        )
    added = context.ledger.imports.add(file)
    return Imported(
        added=added,
        known=len(file.votes) - added,
        against_itself=file.against_itself,
        outside=tuple(outside),
    )
