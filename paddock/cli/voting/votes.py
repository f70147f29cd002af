"""`paddock export`, `import-votes` and `rate`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from domain.arena.standing import ranked
from domain.arena.votes import Imported
from domain.errors import InvalidInput
from domain.formats.vote_file import read_votes
from domain.values import suggest
from paddock.cli import display
from paddock.cli.arena import GROUPS_WARNING, print_standings
from paddock.cli.options import JsonFlag, connect, read_input
from paddock.cli.voting.review import review_path
from paddock.client import submission_path

MAX_NAMES_SHOWN = 5

VotesFileArg = Annotated[
    Path, typer.Argument(metavar="FILE", help="Votes, as CSV, JSON, JSON lines or Parquet.")
]
ClusterOption = Annotated[
    str | None,
    typer.Option(
        metavar="COLUMN", help="The conversation id column. Intervals are clustered by it."
    ),
]


def export(
    submission_id: Annotated[
        str | None,
        typer.Argument(metavar="ID", help="A submission id. Omit it to export all (admins only)."),
    ] = None,
    judged: Annotated[
        bool,
        typer.Option("--judged", help="Export the model-judged pairs of your comparisons instead."),
    ] = False,
    review: Annotated[
        str | None, typer.Option(metavar="ID", help="Export people's votes in this review instead.")
    ] = None,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV instead of JSON lines.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON lines (the default).")
    ] = False,
) -> None:
    """Print votes as preference data: prompt, chosen, rejected."""
    path = _export_path(submission_id, judged, review)
    for chunk in connect().download(path, format="csv" if csv and not as_json else "jsonl"):
        sys.stdout.buffer.write(chunk)


def _export_path(submission_id: str | None, judged: bool, review: str | None) -> str:
    if review is None:
        kind = "judged_preferences" if judged else "preferences"
        return f"/{kind}" if submission_id is None else submission_path(submission_id, kind)
    if judged or submission_id is not None:
        raise InvalidInput(
            "--review cannot be combined with --judged or a submission id.",
            "Export them one at a time.",
        )
    return f"{review_path(review)}/preferences"


def import_votes(
    file: VotesFileArg, cluster: ClusterOption = None, as_json: JsonFlag = False
) -> None:
    """Import a file of votes into the arena, all or nothing (admins only)."""
    query = {"name": str(file)}
    if cluster:
        query["cluster"] = cluster
    with display.err.status("Importing"):
        result = Imported(**connect().call("POST", "/votes/import", read_input(file), **query))
    if as_json:
        display.print_json(result)
        return
    print(f"Added {result.added:,} votes. {result.known:,} had been imported before.")
    _warn_of_skipped_rows(result.against_itself)
    if result.outside:
        names = ", ".join(result.outside[:MAX_NAMES_SHOWN])
        if len(result.outside) > MAX_NAMES_SHOWN:
            names += ", …"
        display.notice(
            f"{len(result.outside)} models are not submissions and are listed separately: {names}",
            "yellow",
        )


def rate(
    file: VotesFileArg,
    cluster: ClusterOption = None,
    anchor: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Fix this model's rating at 1000.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Rate the models in a file of votes, with 95% confidence intervals."""
    from domain.arena.ratings import Ratings  # pandas is slow to import.
    from domain.arena.tally import vote_frame

    parsed = read_votes(read_input(file), str(file), cluster)
    ratings = Ratings(vote_frame(parsed.votes))
    if anchor is not None and anchor not in ratings.names:
        raise InvalidInput(f"{file} has no votes on {anchor!r} ({suggest(anchor, ratings.names)}).")
    standings = ranked(ratings.standings(anchor))
    with_groups = standings[-1].group > 1
    if as_json:
        omitted = {"ci_half_width", "wins", "rank"}
        display.print_json([standing.model_dump(exclude=omitted) for standing in standings])
    else:
        print_standings(standings, with_groups)
    _warn_of_skipped_rows(parsed.against_itself)
    if with_groups:
        display.notice(GROUPS_WARNING, "yellow")


def _warn_of_skipped_rows(count: int) -> None:
    if count:
        display.notice(f"Skipped {count:,} rows that compare a model with itself.", "yellow")
