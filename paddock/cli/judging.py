"""`paddock judge` and `paddock compare`"""

from pathlib import Path
from typing import Annotated

import typer

from domain.errors import InvalidInput, PaddockError
from domain.evaluation.comparison import Comparison, PairVerdict
from domain.evaluation.judging import LOGGED, JudgedBoard, Judging, JudgingRequest
from domain.formats.text import decode
from paddock.cli import display
from paddock.cli.arena import print_judged
from paddock.cli.options import (
    JsonFlag,
    connect,
    load_conversations,
    print_warnings,
    read_input,
    resolve_repo,
)
from paddock.cli.progress import CTRL_C_HINT
from paddock.cli.verdicts import print_comparison, print_verdicts
from paddock.client import Client
from paddock.report import comparison_report

EXIT_WORSE = 3  # 1 is for errors, and 2 for a wrong command line.

ConversationsOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Character cards, chat logs or a data set: a file, or a folder of files.",
        show_default="50 built-in conversations",
    ),
]
LimitOption = Annotated[
    int | None, typer.Option(metavar="N", help="Use only the first N conversations.")
]
JudgeOption = Annotated[
    str | None, typer.Option("--judge", metavar="REPO", help="A reward model to judge with.")
]
RubricOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A text that tells a chat judge what to look for."),
]
_CONTESTANT = "A submission's id or alias, or `logged` for the replies in --conversations."


def judge(
    submissions: Annotated[
        list[str] | None,
        typer.Argument(metavar="ID...", help="Submission ids. Default: all deployed submissions."),
    ] = None,
    conversations: ConversationsOption = None,
    limit: LimitOption = None,
    judge_repo: JudgeOption = None,
    rubric: RubricOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare every pair of submissions, and show the judge's leaderboard and the verdicts."""
    request = judging_request(submissions or [], conversations, limit, judge_repo, rubric)
    client = connect()
    judging = run_judging(client, "/judgings", request)
    [found] = client.call("GET", "/judged_leaderboards", judge=str(judging.judge))
    board = JudgedBoard(**found)
    verdicts = [
        PairVerdict(**row) for row in client.call("GET", f"/judgings/{judging.id}/verdicts")
    ]
    if as_json:
        display.print_json(dict(board) | {"verdicts": verdicts})
    else:
        print_judged(board)
        print_verdicts(verdicts)


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help=_CONTESTANT)],
    b: Annotated[str, typer.Argument(metavar="B", help="The same, such as production.")],
    conversations: ConversationsOption = None,
    limit: LimitOption = None,
    judge_repo: JudgeOption = None,
    rubric: RubricOption = None,
    turns: Annotated[
        int, typer.Option(metavar="N", help="Let a simulated user carry each chat on to N replies.")
    ] = 1,
    user: Annotated[
        str | None,
        typer.Option(metavar="ID", help="A submission to play that user.", show_default="a script"),
    ] = None,
    fail_if_worse: Annotated[
        bool, typer.Option("--fail-if-worse", help="Exit with 3 if A is significantly worse.")
    ] = False,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Where to write the HTML report.", show_default="compare-A-B.html"
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Decide which of two contestants is better and why, and write a side-by-side report."""
    if report and (report.is_dir() or not report.parent.is_dir()):
        raise InvalidInput(
            f"The report cannot be written to {report}.", "Give a file path in an existing folder."
        )
    request = judging_request([a, b], conversations, limit, judge_repo, rubric, turns, user)
    client = connect()
    judging = run_judging(client, "/comparisons", request)
    result = Comparison(**client.call("GET", f"/comparisons/{judging.id}"))
    report = report or Path(f"compare-{a}-{b}.html")
    report.write_text(comparison_report(result), encoding="utf-8")
    if as_json:
        display.print_json(result)
    else:
        print_comparison(result)
    display.notice(f"Wrote the side-by-side report to {report}", "dim")
    if fail_if_worse and result.a_is_worse:
        raise typer.Exit(EXIT_WORSE)
    if fail_if_worse and result.incomplete:
        raise PaddockError(f"The gate cannot pass. {result.incomplete}", "Compare again to retry.")


def judging_request(
    contestants: list[str],
    file: Path | None,
    limit: int | None,
    repo: str | None,
    rubric: Path | None = None,
    turns: int = 1,
    user: str | None = None,
) -> JudgingRequest:
    conversations = load_conversations(file, with_reply=LOGGED in contestants) if file else []
    fields = {
        "submissions": contestants,
        "conversations": conversations[:limit],
        "limit": limit,
        "judge_repo": repo and resolve_repo(repo),
        "rubric": rubric and _read_rubric(rubric),
        "turns": turns,
        "user": user,
    }
    return JudgingRequest.parse(fields)


def _read_rubric(file: Path) -> str:
    text = decode(read_input(file), str(file))
    if not text.strip():
        raise InvalidInput(f"The rubric {file} is empty.", "Fill it, or leave out --rubric.")
    return text


def run_judging(client: Client, path: str, request: JudgingRequest) -> Judging:
    started = client.call("POST", path, request.model_dump(mode="json"))
    print_warnings(started["warnings"])
    judging = Judging(**started)
    size = f"{len(judging.submissions)} contestants on {len(judging.conversations)} conversations"
    display.notice(f"Judging {judging.id}: {size}. {CTRL_C_HINT}", "dim")
    with display.err.status("") as status:
        return client.wait_for_judging(judging, lambda text: status.update(display.plain(text)))
