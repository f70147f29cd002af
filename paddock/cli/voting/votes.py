"""`paddock export`, `import-votes` and `rate`"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from domain.arena.standing import LengthEffect, Standing, ranked
from domain.arena.votes import Imported
from domain.errors import InvalidInput
from domain.formats.votes.file import VoteFile, read_votes
from domain.values import suggest
from paddock.cli import display
from paddock.cli.arena import GROUPS_WARNING, print_standings
from paddock.cli.options import JsonFlag, connect, read_input
from paddock.cli.voting.review import review_path
from paddock.client import submission_path

MAX_NAMES_SHOWN = 5
ONE_AT_A_TIME = "Export them one at a time."
LENGTH_COLUMNS = "the columns response_a and response_b, or length_a and length_b"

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
    kept: Annotated[
        bool,
        typer.Option(
            "--kept", help="Export the kept and discarded replies of the model arena instead."
        ),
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
    path = _export_path(submission_id, judged, kept, review)
    for chunk in connect().download(path, format="csv" if csv and not as_json else "jsonl"):
        sys.stdout.buffer.write(chunk)


def _export_path(submission_id: str | None, judged: bool, kept: bool, review: str | None) -> str:
    if kept and (judged or review is not None):
        raise InvalidInput("--kept cannot be combined with --judged or --review.", ONE_AT_A_TIME)
    if review is None:
        kind = "judged_preferences" if judged else "kept_preferences" if kept else "preferences"
        return f"/{kind}" if submission_id is None else submission_path(submission_id, kind)
    if judged or submission_id is not None:
        raise InvalidInput(
            "--review cannot be combined with --judged or a submission id.", ONE_AT_A_TIME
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
    for warning in result.warnings:
        display.notice(warning, "yellow")
    if result.outside:
        names = _listed(result.outside)
        display.notice(
            f"{len(result.outside)} models are not submissions: {names}",
            "yellow",
        )


def rate(
    file: VotesFileArg,
    cluster: ClusterOption = None,
    anchor: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Fix this model's rating at 1000.")
    ] = None,
    control: Annotated[
        Literal["length"] | None,
        typer.Option(help=f"Take out the voters' taste for length. Needs {LENGTH_COLUMNS}."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Rate the models in a file of votes, with 95% confidence intervals."""
    from domain.arena.length_control import LengthControlledRatings  # pandas is slow to import.
    from domain.arena.ratings import Ratings
    from domain.arena.tally import vote_frame

    parsed = read_votes(read_input(file), str(file), cluster)
    if control:
        _check_lengths(parsed, file)
    votes = vote_frame(parsed.votes)
    ratings = LengthControlledRatings(votes) if control else Ratings(votes)
    if anchor is not None and anchor not in ratings.names:
        which = "votes with lengths" if control else "votes"
        hint = suggest(anchor, ratings.names)
        raise InvalidInput(f"{file} has no {which} on {anchor!r} ({hint}).")
    standings = ranked(ratings.standings(anchor))
    effect = ratings.effect if isinstance(ratings, LengthControlledRatings) else None
    _print_ratings(standings, effect, as_json)
    _warn_of_skipped_rows(parsed.against_itself)
    if effect and effect.votes_without_lengths:
        unrated = sorted({*votes["a"], *votes["b"]} - {*ratings.names})
        _warn_of_missing_lengths(effect.votes_without_lengths, unrated)


def _check_lengths(parsed: VoteFile, file: Path) -> None:
    if parsed.length_errors:
        raise InvalidInput(parsed.length_errors[0])
    if all(vote.length_a is None for vote in parsed.votes):
        raise InvalidInput(
            f"{file} gives neither the replies nor their lengths.",
            f"Add {LENGTH_COLUMNS}. Beside winner and loser, end them in _winner and _loser.",
        )


def _print_ratings(standings: list[Standing], effect: LengthEffect | None, as_json: bool) -> None:
    with_groups = standings[-1].group > 1
    if as_json:
        omitted = {"ci_half_width", "wins", "rank"}
        extra = {"length_effect": effect} if effect else {}
        display.print_json([each.model_dump(exclude=omitted) | extra for each in standings])
    else:
        print_standings(standings, with_groups)
        if effect:
            display.print_text(f"Controlled for length. {effect}")
    if with_groups:
        display.notice(GROUPS_WARNING, "yellow")


def _warn_of_missing_lengths(count: int, unrated: Sequence[str]) -> None:
    warning = f"Left out {count:,} votes whose replies and lengths are empty."
    if unrated:
        warning += f" That leaves no rating for {_listed(unrated)}."
    display.notice(warning, "yellow")


def _warn_of_skipped_rows(count: int) -> None:
    if count:
        display.notice(f"Skipped {count:,} rows that compare a model with itself.", "yellow")


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(names[:MAX_NAMES_SHOWN])
    return f"{shown}, …" if len(names) > MAX_NAMES_SHOWN else shown
