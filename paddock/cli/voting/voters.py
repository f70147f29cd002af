"""`paddock voters` and `paddock imports`"""

from collections.abc import Sequence
from typing import Annotated
from urllib.parse import quote

import typer

from domain.arena.sources import DecidedSource, Decision, ScreeningReport
from domain.arena.votes import VoteImport
from paddock.cli import display
from paddock.cli.options import JsonFlag, connect

voters_app = typer.Typer()
imports_app = typer.Typer()

SourceArg = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE",
        help="voter:ID, address:ID, developer:NAME, file:NAME or user:DEVELOPER/USER_ID.",
    ),
]
ImportArg = Annotated[str, typer.Argument(metavar="ID", help="As shown by `paddock imports`.")]


@voters_app.callback(invoke_without_command=True)
def voters(context: typer.Context, as_json: JsonFlag = False) -> None:
    """Show the voters whom screening has flagged, and void or clear them (admins only)."""
    if context.invoked_subcommand:
        return
    report = ScreeningReport(**connect().call("GET", "/votes/screening"))
    if as_json:
        display.print_json(report)
        return
    display.print_text(report.summary if report.timestamp else "No votes have been screened yet.")
    flagged = [(row.source, row.size, row.reason, row.scope, row.group) for row in report.flagged]
    _print_section("Flagged", flagged, "why", "flagged", "through")
    decided = [(row.source, row.size, row.decision, row.admin) for row in report.decided]
    _print_section("Voided or cleared", decided, "decision", "by")
    _print_section("Most active", [(row.source, row.size) for row in report.most_active])


@voters_app.command()
def void(source: SourceArg, as_json: JsonFlag = False) -> None:
    """Leave out all past and future votes of a voter or a group. Nothing is deleted."""
    _decide(source, "voided", as_json)


@voters_app.command()
def clear(source: SourceArg, as_json: JsonFlag = False) -> None:
    """Never flag this voter or group. A group's voters are still screened singly."""
    _decide(source, "cleared", as_json)


@voters_app.command()
def reset(source: SourceArg, as_json: JsonFlag = False) -> None:
    """Take back `void` or `clear`, so that screening decides again."""
    _decide(source, "screened", as_json)


@imports_app.callback(invoke_without_command=True)
def imports(context: typer.Context, as_json: JsonFlag = False) -> None:
    """List the imports of votes, and undo or restore one (admins only)."""
    if context.invoked_subcommand:
        return
    found = [VoteImport(**row) for row in connect().call("GET", "/votes/imports")]
    if as_json:
        display.print_json(found)
    else:
        _print_imports(found)


@imports_app.command()
def undo(import_id: ImportArg, as_json: JsonFlag = False) -> None:
    """Stop counting an import's votes. Nothing is deleted."""
    _change_import(import_id, "undo", as_json)


@imports_app.command()
def restore(import_id: ImportArg, as_json: JsonFlag = False) -> None:
    """Count an undone import's votes again."""
    _change_import(import_id, "restore", as_json)


def _decide(source: str, decision: Decision, as_json: bool) -> None:
    body = {"source": source, "decision": decision}
    decided = DecidedSource(**connect().call("POST", "/votes/decisions", body))
    if as_json:
        display.print_json(decided)
    else:
        display.print_text(f"{decided.source} ({decided.size}) is {decided.decision}.")


def _change_import(import_id: str, action: str, as_json: bool) -> None:
    path = f"/votes/imports/{quote(import_id, safe='')}/{action}"
    changed = VoteImport(**connect().call("POST", path))
    if as_json:
        display.print_json(changed)
    else:
        _print_imports([changed])


def _print_section(title: str, rows: Sequence[Sequence[object]], *more_headers: str) -> None:
    display.print_text(f"\n{title}" if rows else f"\n{title}: none", "bold")
    if rows:
        display.print_table(("id", "votes", *more_headers), rows)


def _print_imports(found: list[VoteImport]) -> None:
    rows = (
        (each.id, each.timestamp.date(), each.file_name, f"{each.votes:,}", each.state)
        for each in found
    )
    display.print_table(("id", "date", "file", "votes", "state"), rows)
