"""`paddock judge` and `paddock compare`"""

import time
from pathlib import Path
from typing import Annotated

import typer

from domain.errors import InvalidInput, PaddockError
from domain.evaluation.comparison import Comparison
from domain.evaluation.judging import NO_JUDGE, JudgedBoard, Judging, JudgingRequest
from domain.formats.conversation_file import read_conversations
from paddock.cli import display
from paddock.cli.arena import print_judged
from paddock.cli.options import Json, connect, locate, read_input
from paddock.cli.progress import POLL_SECONDS
from paddock.client import Client
from paddock.report import comparison_report

Conversations = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Our shape, OpenAI messages, ShareGPT, or character cards.",
        show_default="50 built-in ones",
    ),
]
Limit = Annotated[int | None, typer.Option(help="Only the first so many conversations.")]
JudgeRepo = Annotated[
    str | None, typer.Option("--judge", metavar="REPO", help="A reward model to judge with.")
]


def judge(
    submissions: Annotated[
        list[str] | None, typer.Argument(metavar="ID...", help="By default, all that are deployed.")
    ] = None,
    conversations: Conversations = None,
    limit: Limit = None,
    judge_repo: JudgeRepo = None,
    as_json: Json = False,
) -> None:
    """Let a model judge submissions against each other, and show its leaderboard."""
    request, client = _request(submissions or [], conversations, limit, judge_repo), connect()
    judging = _run(client, "/judgings", request)
    boards = (JudgedBoard(**each) for each in client.call("GET", "/judged_leaderboards"))
    [board] = (each for each in boards if each.judge == judging.judge)
    display.print_json(board) if as_json else print_judged(board)


def compare(
    a: Annotated[str, typer.Argument(metavar="A")],
    b: Annotated[str, typer.Argument(metavar="B")],
    conversations: Conversations = None,
    limit: Limit = None,
    judge_repo: JudgeRepo = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", show_default="compare-A-B.html")
    ] = None,
    as_json: Json = False,
) -> None:
    """Say which of two submissions is better, and write their replies side by side."""
    if report and (report.is_dir() or not report.parent.is_dir()):
        raise InvalidInput(f"The report cannot be written to {report}.", "Name a file in a folder.")
    request, client = _request([a, b], conversations, limit, judge_repo), connect()
    judging = _run(client, "/comparisons", request)
    result = Comparison(**client.call("GET", f"/comparisons/{judging.id}"))
    report = report or Path(f"compare-{a}-{b}.html")
    report.write_text(comparison_report(result), encoding="utf-8")
    if as_json:
        display.print_json(result)
    else:
        display.print_table(("", a, b), result.facts)
        lines = [f"\n{result.verdict}."]
        if result.win_rate:
            lines.append(f"{a} won {result.win_rate}.")
        lines.append(
            f"Model-judged by {result.judge}. {result.consistency}" if result.judge else NO_JUDGE
        )
        display.out.print(display.plain("\n".join(lines)), soft_wrap=True)
    display.say(f"The replies are side by side in {report}", "dim")


def _request(
    submissions: list[str], file: Path | None, limit: int | None, repo: str | None
) -> JudgingRequest:
    read = read_conversations(read_input(file), str(file)) if file else []
    fields = {"submissions": submissions, "conversations": read[:limit], "limit": limit}
    return JudgingRequest.parse(fields | {"judge_repo": repo and locate(repo)})


def _run(client: Client, path: str, request: JudgingRequest) -> Judging:
    judging = Judging(**client.call("POST", path, request.model_dump(mode="json")))
    size = f"{len(judging.submissions)} submissions on {len(judging.conversations)} conversations"
    display.say(f"Judging {judging.id}: {size}. Ctrl-C stops the watching, not the work.", "dim")
    with display.err.status("") as status:
        while judging.outcome.open:
            status.update(display.plain(judging.detail or "waiting for the judge run to start"))
            time.sleep(POLL_SECONDS)
            judging = Judging(**client.poll(f"/judgings/{judging.id}"))
    if judging.failure:
        raise PaddockError(str(judging.failure))
    return judging
