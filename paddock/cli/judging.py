"""`paddock judge` and `paddock compare`"""

import time
from pathlib import Path
from typing import Annotated

import typer

from domain.errors import InvalidInput, PaddockError
from domain.evaluation.comparison import Comparison
from domain.evaluation.judging import NO_JUDGE, JudgedBoard, Judging, JudgingRequest
from paddock.cli import display
from paddock.cli.arena import print_judged
from paddock.cli.options import JsonFlag, connect, load_conversations, resolve_repo
from paddock.cli.progress import CTRL_C_HINT, POLL_SECONDS
from paddock.client import Client
from paddock.report import comparison_report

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


def judge(
    submissions: Annotated[
        list[str] | None,
        typer.Argument(metavar="ID...", help="Submission ids. Default: all deployed submissions."),
    ] = None,
    conversations: ConversationsOption = None,
    limit: LimitOption = None,
    judge_repo: JudgeOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Rank submissions with a model as the judge, and show the leaderboard."""
    request = _request(submissions or [], conversations, limit, judge_repo)
    client = connect()
    judging = _run(client, "/judgings", request)
    boards = (JudgedBoard(**each) for each in client.call("GET", "/judged_leaderboards"))
    [board] = (each for each in boards if each.judge == judging.judge)
    if as_json:
        display.print_json(board)
    else:
        print_judged(board)


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help="The first submission id.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The second submission id.")],
    conversations: ConversationsOption = None,
    limit: LimitOption = None,
    judge_repo: JudgeOption = None,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Where to write the HTML report.", show_default="compare-A-B.html"
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Judge which of two submissions is better, and write a side-by-side report."""
    if report and (report.is_dir() or not report.parent.is_dir()):
        raise InvalidInput(
            f"The report cannot be written to {report}.", "Give a file path in an existing folder."
        )
    request = _request([a, b], conversations, limit, judge_repo)
    client = connect()
    judging = _run(client, "/comparisons", request)
    result = Comparison(**client.call("GET", f"/comparisons/{judging.id}"))
    report = report or Path(f"compare-{a}-{b}.html")
    report.write_text(comparison_report(result), encoding="utf-8")
    if as_json:
        display.print_json(result)
    else:
        display.print_table(("", a, b), result.facts)
        display.print_text(f"\n{result.verdict}.")
        if result.win_rate:
            display.print_text(f"{a} won {result.win_rate}.")
        if result.judge:
            display.print_text(f"Model-judged by {result.judge}. {result.consistency}")
        else:
            display.print_text(NO_JUDGE)
    display.notice(f"Wrote the side-by-side report to {report}", "dim")


def _request(
    submissions: list[str], file: Path | None, limit: int | None, repo: str | None
) -> JudgingRequest:
    conversations = load_conversations(file) if file else []
    fields = {
        "submissions": submissions,
        "conversations": conversations[:limit],
        "limit": limit,
        "judge_repo": repo and resolve_repo(repo),
    }
    return JudgingRequest.parse(fields)


def _run(client: Client, path: str, request: JudgingRequest) -> Judging:
    judging = Judging(**client.call("POST", path, request.model_dump(mode="json")))
    size = f"{len(judging.submissions)} submissions on {len(judging.conversations)} conversations"
    display.notice(f"Judging {judging.id}: {size}. {CTRL_C_HINT}", "dim")
    with display.err.status("") as status:
        while judging.outcome.open:
            status.update(display.plain(judging.detail or "waiting for the judge run to start"))
            time.sleep(POLL_SECONDS)
            judging = Judging(**client.poll(f"/judgings/{judging.id}"))
    if judging.failure:
        raise PaddockError(str(judging.failure))
    return judging
