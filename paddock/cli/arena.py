"""Commands for the arena: the leaderboard, and votes on their way in and out."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from domain.arena.standing import Standing, ranked
from domain.arena.votes import Imported
from domain.errors import InvalidInput
from domain.evaluation.judging import JudgedBoard
from domain.formats.vote_file import read_votes
from domain.submission.leaderboard import Filters, Leaderboard
from domain.submission.record import Record
from domain.values import suggest
from paddock.cli import display
from paddock.cli.options import Id, Json, connect, read_input
from paddock.client import path_of

VotesFile = Annotated[Path, typer.Argument(metavar="FILE", help="CSV, JSON or JSON lines.")]
Cluster = Annotated[
    str | None,
    typer.Option(metavar="COLUMN", help="The column that votes on one conversation share."),
]
APART = "The groups have never met, so their ratings cannot be compared."


def leaderboard(
    developer: Annotated[str | None, typer.Option(help="Only this developer's.")] = None,
    size: Annotated[str | None, typer.Option(help="Such as 135M, 7B-13B, or -1B.")] = None,
    since: Annotated[str | None, typer.Option(metavar="DATE", help="Submitted since.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="Submitted until.")] = None,
    limit: Annotated[int | None, typer.Option(help="Only the best so many.")] = None,
    judged: Annotated[
        bool, typer.Option("--judged", help="Show the model-judged ones instead, whole.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show the ratings by people's votes."""
    if judged:
        _show_judged(as_json)
        return
    fields = {"start_date": since, "end_date": until, "developer_uid": developer, "size": size}
    query = Filters.parse(fields | {"limit": limit}).model_dump(mode="json", exclude_defaults=True)
    board = Leaderboard(**connect().call("GET", "/latest_leaderboard", **query))
    if as_json:
        display.print_json(board)
        return
    headers = ("rank", "id", "rating", "95% interval", "battles", "won", "status", "note")
    display.print_table(headers, (_row(row, board.groups > 1) for row in board.leaderboard_rows))
    if board.outside:
        display.out.print("\nKnown only from imported votes:")
        print_standings(board.outside, board.groups > 1)
    if board.timestamp:
        display.say(f"{board.votes:,} votes, as of {board.timestamp.astimezone():%c}.", "dim")
    if board.groups > 1:
        display.say(APART, "yellow")


def pin(
    submission_id: Id,
    off: Annotated[bool, typer.Option("--off", help="Let it be retired again.")] = False,
    as_json: Json = False,
) -> None:
    """Keep a submission from being retired (admins only)."""
    record = connect().act(submission_id, "unpin" if off else "pin")
    said = f"{submission_id} is {'pinned' if record.pinned else 'not pinned'}"
    display.print_json(record) if as_json else display.out.print(display.plain(said))


def export(
    submission_id: Annotated[
        str | None, typer.Argument(metavar="ID", help="Without one, all (admins only).")
    ] = None,
    csv: Annotated[bool, typer.Option("--csv", help="CSV in place of JSON lines.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="JSON lines: the default.")] = False,
) -> None:
    """Print what voters preferred: prompt, chosen, rejected."""
    path = "/preferences" if submission_id is None else path_of(submission_id, "preferences")
    for chunk in connect().download(path, format="csv" if csv and not as_json else "jsonl"):
        sys.stdout.buffer.write(chunk)


def import_votes(file: VotesFile, cluster: Cluster = None, as_json: Json = False) -> None:
    """Add a file's votes to the arena, all or none (admins only)."""
    query = {"name": str(file)} | ({"cluster": cluster} if cluster else {})
    with display.err.status("Importing"):
        result = Imported(**connect().call("POST", "/votes/import", read_input(file), **query))
    if as_json:
        display.print_json(result)
        return
    print(f"Added {result.added:,} votes. {result.known:,} had been imported before.")
    _say_left_out(result.against_itself)
    if names := result.outside:
        some = ", ".join(names[:5]) + ", …" * (len(names) > 5)
        display.say(
            f"{len(names)} models are no submissions, and are listed apart: {some}", "yellow"
        )


def rate(
    file: VotesFile,
    cluster: Cluster = None,
    anchor: Annotated[str | None, typer.Option(help="The model whose rating is 1000.")] = None,
    as_json: Json = False,
) -> None:
    """Rate the models in a file of votes, with 95% intervals."""
    from domain.arena.ratings import Ratings  # pandas is slow to import.
    from domain.arena.tally import vote_frame

    read = read_votes(read_input(file), str(file), cluster)
    ratings = Ratings(vote_frame(read.votes))
    if anchor is not None and anchor not in ratings.names:
        raise InvalidInput(f"{file} has no votes on {anchor!r} ({suggest(anchor, ratings.names)}).")
    standings = ranked(ratings.standings(anchor))
    apart = standings[-1].group > 1
    if as_json:
        display.print_json(
            [each.model_dump(exclude={"doubt", "wins", "rank"}) for each in standings]
        )
    else:
        print_standings(standings, apart)
    _say_left_out(read.against_itself)
    if apart:
        display.say(APART, "yellow")


def print_standings(standings: Sequence[Standing], with_groups: bool) -> None:
    display.print_table(
        ("rank", "name", "rating", "95% interval", "battles", "won", *["group"] * with_groups),
        (
            (
                each.rank,
                each.name,
                f"{each.rating:.0f}",
                f"{each.low:.0f} to {each.high:.0f}",
                each.battles,
                f"{each.wins / each.battles:.0%}",
                *[each.group] * with_groups,
            )
            for each in standings
        ),
    )


def print_judged(board: JudgedBoard) -> None:
    display.out.print(display.plain(f"Model-judged by {board.judge}", "bold"), soft_wrap=True)
    print_standings(board.standings, apart := any(each.group > 1 for each in board.standings))
    display.out.print(display.plain(f"{board.consistency} {APART * apart}"), soft_wrap=True)


def _show_judged(as_json: bool) -> None:
    boards = [JudgedBoard(**each) for each in connect().call("GET", "/judged_leaderboards")]
    if as_json:
        display.print_json(boards)
        return
    for board in boards:
        print_judged(board)
    if not boards:
        display.say("Nothing has been judged yet. Run `paddock judge`.")


def _row(record: Record, with_groups: bool) -> tuple[object, ...]:
    interval = record.celo_interval
    notes = (
        with_groups and record.celo_group and f"group {record.celo_group}",
        record.ineligible_reason and f"ineligible: {record.ineligible_reason}",
        record.retirement and "retired",
        record.pinned and "pinned",
    )
    return (
        record.rank,
        record.submission_id,
        interval and f"{record.celo_rating:.0f}",
        interval and f"{interval[0]:.0f} to {interval[1]:.0f}",
        record.num_battles,
        interval and f"{record.win_ratio:.0%}",
        record.status,
        ", ".join(str(note) for note in notes if note),
    )


def _say_left_out(rows: int) -> None:
    if rows:
        display.say(f"{rows:,} rows set a model against itself, and were left out.", "yellow")
