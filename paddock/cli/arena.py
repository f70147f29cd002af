"""`paddock leaderboard` and `paddock pin`"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Annotated

import typer

from domain.arena.keeps.board import GROUPS_NOTE, KeepRates
from domain.arena.standing import Standing
from domain.errors import InvalidInput
from domain.evaluation.judging import UNMEASURED, JudgedBoard
from domain.submission.leaderboard import Filters, Leaderboard
from domain.submission.record import Record
from paddock.cli import display
from paddock.cli.options import JsonFlag, SubmissionIdArg, connect
from paddock.cli.records import descriptions

RANKS_NOTE = "Ranks count defects too, and ratings do not."
HEADERS = (
    *("rank", "id", "name", "rating", "95% interval", "length controlled"),
    *("battles", "won", "status", "note"),
)
GROUPS_WARNING = "The groups never met in a battle, so ratings are only comparable within a group."


def leaderboard(
    developer: Annotated[str | None, typer.Option(help="Only this developer's models.")] = None,
    size: Annotated[
        str | None, typer.Option(help="Only this model size or range, e.g. 135M, 7B-13B or -1B.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="DATE", help="Only models submitted since this date.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="DATE", help="Only models submitted up to this date.")
    ] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Only the top N models.")] = None,
    judged: Annotated[
        bool,
        typer.Option("--judged", help="Show the model-judged leaderboards instead, unfiltered."),
    ] = False,
    kept: Annotated[
        bool,
        typer.Option("--kept", help="Show the keep rates of the model arena instead, unfiltered."),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the ratings from human votes."""
    if judged and kept:
        raise InvalidInput("--judged and --kept are different boards.", "Choose one.")
    if kept:
        if (developer, size, since, until, limit) != (None,) * 5:
            raise InvalidInput("--kept takes no filters.")
        _show_kept(as_json)
        return
    if judged:
        _show_judged(as_json)
        return
    filters = Filters.parse(
        {
            "start_date": since,
            "end_date": until,
            "developer_uid": developer,
            "size": size,
            "limit": limit,
        }
    )
    query = filters.model_dump(mode="json", exclude_defaults=True)
    board = Leaderboard(**connect().call("GET", "/latest_leaderboard", **query))
    if as_json:
        display.print_json(board)
        return
    with_groups = board.groups > 1
    names = descriptions(board.leaderboard_rows)
    rows = (_row(each, names[each.submission_id], with_groups) for each in board.leaderboard_rows)
    display.print_table(HEADERS, rows)
    if board.outside:
        display.out.print("\nModels that appear only in imported votes:")
        print_standings(board.outside, with_groups, controlled=board.outside_length_controlled)
    if board.length_effect:
        display.notice(str(board.length_effect), "dim")
    if board.timestamp:
        _print_totals(f"{board.votes:,} votes", board.left_out, board.timestamp)
    if with_groups:
        display.notice(GROUPS_WARNING, "yellow")


def pin(
    submission_id: SubmissionIdArg,
    off: Annotated[bool, typer.Option("--off", help="Unpin it instead.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Protect a submission from automatic retirement (admins only)."""
    record = connect().act(submission_id, "unpin" if off else "pin")
    if as_json:
        display.print_json(record)
    else:
        display.print_text(f"{submission_id} is {'pinned' if record.pinned else 'not pinned'}")


def print_standings(
    standings: Sequence[Standing],
    with_groups: bool,
    names: Mapping[str, str] | None = None,
    controlled: Sequence[Standing] = (),
) -> None:
    """With `names`, the standings are those of submissions, and `Standing.name` is an id."""
    identity = ["id", "name"] if names else ["name"]
    headers = ["rank", *identity, "rating", "95% interval", "battles", "won"]
    length_controlled = {each.name: f"{each.rating:.0f}" for each in controlled}
    if controlled:
        headers.append("length controlled")
    if with_groups:
        headers.append("group")
    rows = []
    for standing in standings:
        row = [
            standing.rank,
            standing.name,
            *([names.get(standing.name)] if names else []),
            f"{standing.rating:.0f}",
            f"{standing.low:.0f} to {standing.high:.0f}",
            standing.battles,
            f"{standing.wins / standing.battles:.0%}",
        ]
        if controlled:
            row.append(length_controlled.get(standing.name))
        if with_groups:
            row.append(standing.group)
        rows.append(row)
    display.print_table(headers, rows)


def print_judged(board: JudgedBoard) -> None:
    with_groups = any(standing.group > 1 for standing in board.standings)
    display.print_text(f"Model-judged by {board.judge}", "bold")
    print_standings(board.standings, with_groups, _names(each.name for each in board.standings))
    footer = f"{board.accuracy or UNMEASURED} {board.consistency} {RANKS_NOTE}"
    if with_groups:
        footer += f" {GROUPS_WARNING}"
    display.print_text(footer)


def _names(ids: Iterable[str]) -> dict[str, str]:
    """From the leaderboard, where every key can read every submission's name."""
    rows = connect().call("GET", "/leaderboard")
    return descriptions([Record(**rows[each]) for each in ids if each in rows])


def _show_judged(as_json: bool) -> None:
    boards = [JudgedBoard(**each) for each in connect().call("GET", "/judged_leaderboards")]
    if as_json:
        display.print_json(boards)
        return
    for board in boards:
        print_judged(board)
    if not boards:
        display.notice("Nothing has been judged yet. Run `paddock judge`.")


def _show_kept(as_json: bool) -> None:
    board = KeepRates(**connect().call("GET", "/keep_rates"))
    if as_json:
        display.print_json(board)
        return
    if not (board.rows and board.timestamp):
        display.notice("No keep rates yet. They come from chats with the model `arena` on /v1.")
        return
    names = _names(row.submission_id for row in board.rows)
    headers = ("rank", "id", "name", "keep rate", "95% interval", "kept", "discarded", "group")
    rows = (
        (
            row.rank,
            row.submission_id,
            names.get(row.submission_id),
            f"{row.keep_rate:.1%}",
            "{:.1%} to {:.1%}".format(*row.interval),
            row.kept,
            row.discarded,
            row.group,
        )
        for row in board.rows
    )
    display.print_table(headers, rows)
    _print_totals(f"{board.replies:,} replies", board.left_out, board.timestamp)
    if board.has_groups:
        display.notice(GROUPS_NOTE, "yellow")


def _print_totals(counted: str, left_out: int, timestamp: datetime) -> None:
    others = f" {left_out:,} more are left out." if left_out else ""
    display.notice(f"{counted}, as of {timestamp.astimezone():%c}.{others}", "dim")


def _row(record: Record, name: str, with_groups: bool) -> tuple[object, ...]:
    notes = []
    if with_groups and record.celo_group:
        notes.append(f"group {record.celo_group}")
    if record.ineligible_reason:
        notes.append(f"ineligible: {record.ineligible_reason}")
    if record.retirement:
        notes.append("retired")
    if record.pinned:
        notes.append("pinned")
    interval = record.celo_interval
    return (
        record.rank,
        record.submission_id,
        name,
        f"{record.celo_rating:.0f}" if interval else None,
        f"{interval[0]:.0f} to {interval[1]:.0f}" if interval else None,
        f"{record.length_controlled_rating:.0f}" if record.length_controlled_interval else None,
        record.num_battles,
        f"{record.win_ratio:.0%}" if interval else None,
        record.status,
        ", ".join(notes),
    )
