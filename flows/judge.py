"""Compares contestants' replies to the same conversations, by their defects and by a judge."""

from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Annotated

from prefect import get_run_logger
from prefect.futures import PrefectFuture
from pydantic import Field

from domain.errors import Cancelled, Conflict
from domain.evaluation.judging import (
    LOGGED,
    Consistency,
    Judging,
    JudgingRequest,
    Ruling,
    is_logged,
)
from domain.formats.conversation_file import read_conversations
from domain.submission.lifecycle import Status
from domain.submission.submission import ADMIN, Submission
from flows.support.decorators import paddock_flow
from flows.support.stages import stage, wait_for_all
from flows.support.tables import publish_standings
from services.context import Context
from services.evaluation import judge_models, judge_replies, judge_requests, judge_work
from services.evaluation.judge_models import Judge
from services.evaluation.judge_work import Batch
from services.evaluation.judged_boards import publish_board
from services.evaluation.transcripts import Transcripts
from services.runs.precedence import ahead_of_evaluations
from services.runs.run import ActiveRun, current
from services.runs.subjects import JudgingSubject


def _create_from_form(
    context: Context, submissions: list[str] | None, conversations: str, judge_repo: str, **_: str
) -> str:
    fields: dict[str, object] = {"submissions": submissions or [], "judge_repo": judge_repo or None}
    if conversations:
        content = Path(conversations).read_bytes()
        file = read_conversations(content, conversations, with_reply=LOGGED in (submissions or ()))
        fields["conversations"] = file.conversations
        for warning in file.warnings:
            get_run_logger().warning(warning)
    return judge_requests.record(context, JudgingRequest.parse(fields), ADMIN).id


@paddock_flow(JudgingSubject, from_form=_create_from_form)
def judge(
    submissions: Annotated[
        list[str] | None, Field(description="Submission ids. By default, all deployed ones.")
    ] = None,
    conversations: Annotated[
        str, Field(description="A file on the platform's machine. By default, built-in ones.")
    ] = "",
    judge_repo: Annotated[str, Field(description="A reward model. Overrides the setting.")] = "",
    judging_id: Annotated[str, Field(description="To resume a judge run: its id.")] = "",
) -> str:
    """Let a model judge submissions against each other. Stored replies and verdicts are reused."""
    run = current()
    judging = run.ledger.judge_runs.get(judging_id)
    model = choose_judge(judging)
    began = datetime.now(UTC)
    generated: list[PrefectFuture[None]] = []
    with ahead_of_evaluations(run):
        # Each pass is one turn, of the contestants or of the simulated user.
        while missing := Transcripts(run.ledger.judge_runs, judging, began).missing():
            for batches in judge_work.generation_rounds(run.context, missing):
                generated += _generate_side_by_side(judging, batches, model)
        with run.machine_lock():
            diagnosed = diagnose(judging, wait_for=[model, *generated])
    return rate(model.name, rule(diagnosed, model))


def _generate_side_by_side(
    judging: Judging, batches: list[Batch], model: Judge
) -> list[PrefectFuture[None]]:
    futures = []
    with ExitStack() as held:
        if not batches[0].submission.is_endpoint:
            held.enter_context(current().machine_lock())
        for batch in batches:
            with _run_for(batch.submission).active():
                futures.append(generate.submit(batch, wait_for=[model]))
        try:
            wait_for_all(futures)
        except Cancelled:
            raise _no_longer_deployed(judging) from None
    return futures


@stage("choose judge")
def choose_judge(judging: Judging) -> Judge:
    run = current()
    model = judge_models.choose_judge(run.context, judging, run.report)
    run.ledger.judge_runs.update(judging.id, judge=model.name)
    return model


@stage("generate", title="generate: {batch.submission.id}")
def generate(batch: Batch) -> None:
    judge_replies.generate_batch(current(), batch)


@stage("diagnose")
def diagnose(judging: Judging) -> Transcripts:
    run = current()
    judge_replies.diagnose_replies(run, Transcripts(run.ledger.judge_runs, judging))
    return Transcripts(run.ledger.judge_runs, judging)


@stage("rule")
def rule(transcripts: Transcripts, model: Judge) -> list[Ruling]:
    """Get the missing verdicts, and return all of this judge's verdicts on first turns."""
    run = current()
    cases = judge_work.open_cases(run.context, transcripts, model.name)
    total = sum(len(case.pairs) for case in cases)
    done = count(1)

    def save(ruling: Ruling) -> None:
        run.ledger.judge_runs.save_ruling(model.name, ruling)
        run.report(f"{next(done):,} of {total:,} verdicts")

    model.rule(cases, save, run)
    return run.ledger.judge_runs.rulings(model.name)


@stage("rate")
def rate(judge_name: str, rulings: list[Ruling]) -> str:
    """Publish the judge's leaderboard, and return a summary of its consistency."""
    standings = publish_board(current().context, judge_name, rulings)
    publish_standings("model-judged", standings, "Model-judged ratings (no human votes)")
    return str(Consistency.of(rulings))


def _no_longer_deployed(judging: Judging) -> Conflict:
    deployed = current().ledger.submissions.ids_with_status(Status.DEPLOYED)
    needed = dict.fromkeys(filter(None, (*judging.submissions, judging.user)))
    gone = ", ".join(name for name in needed if name not in deployed and not is_logged(name))
    return Conflict(f"{gone or 'A submission'} is no longer deployed.", "Judge without it.")


def _run_for(submission: Submission) -> ActiveRun:
    """A copy of the run that also logs to the submission, and names it in its progress."""
    run = current()

    def on_progress(detail: str) -> None:
        run.on_progress(f"{submission.id}: {detail}")

    return replace(run.for_submission(submission), on_progress=on_progress)
