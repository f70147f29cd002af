"""Uses a judge model to compare submissions' replies to the same conversations."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Annotated

import pandas as pd
from prefect import get_run_logger
from pydantic import Field

from domain.arena.ratings import Ratings
from domain.arena.standing import ranked
from domain.chat.truncation import Truncation, warning_for_many
from domain.errors import Cancelled, Conflict
from domain.evaluation.judging import (
    Consistency,
    Judging,
    JudgingRequest,
    Ruling,
    conversation_seed,
    judge_board_name,
)
from domain.formats.conversation_file import read_conversations
from domain.submission.lifecycle import Status
from domain.submission.submission import ADMIN, Submission
from flows.support.decorators import paddock_flow
from flows.support.stages import stage, wait_for_all
from flows.support.tables import publish_standings
from services.context import Context
from services.evaluation import judge_models, judge_requests, judge_work
from services.evaluation.judge_models import Judge
from services.evaluation.judge_work import Batch
from services.runs.run import ActiveRun, current
from services.runs.subjects import JudgingSubject
from services.serving.chat import reply
from services.serving.replicas import await_for_run, start_for_run


def _create_from_form(
    context: Context, submissions: list[str] | None, conversations: str, judge_repo: str, **_: str
) -> str:
    fields: dict[str, object] = {"submissions": submissions or [], "judge_repo": judge_repo or None}
    if conversations:
        file = read_conversations(Path(conversations).read_bytes(), conversations)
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
    generated = []
    for batches in judge_work.generation_rounds(run.context, judging):
        with run.machine_lock():
            for batch in batches:
                with _run_for(batch.submission).active():
                    generated.append(generate.submit(judging, batch, wait_for=[model]))
            try:
                wait_for_all(generated)
            except Cancelled:
                raise _no_longer_deployed(judging) from None
    if model is None:
        return "No judge."
    rulings = rule(judging, model, wait_for=generated)
    return rate(model.name, rulings)


@stage("choose judge")
def choose_judge(judging: Judging) -> Judge | None:
    run = current()
    return judge_models.choose_judge(run.context, judging, run.report)


@stage("generate", title="generate: {batch.submission.id}")
def generate(judging: Judging, batch: Batch) -> None:
    """Store the submission's reply to each of the batch's conversations."""
    run = current()
    judge_runs = run.ledger.judge_runs
    submission = batch.submission
    conversations = judge_runs.conversations(judging)
    stored = judge_runs.replies(submission.id)
    # A retry skips stored replies.
    missing = [key for key in batch.conversations if key not in stored]
    already_done = len(conversations.keys() & stored.keys())
    specs = run.context.replica_specs(submission)

    with ExitStack() as held_slots:
        start_for_run(run, specs, held_slots, batch.keep_awake)
        replicas = await_for_run(run, specs)

        def ask(key: str) -> Truncation:
            run.check_cancelled()
            answer = reply(replicas, submission, conversations[key], conversation_seed(key))
            judge_runs.save_reply(submission.id, key, answer.model_output)
            return answer.truncated

        prompts = []
        with ThreadPoolExecutor(batch.concurrency) as pool:
            for truncated in pool.map(ask, missing):
                prompts.append(truncated)
                run.report(f"{already_done + len(prompts)} of {len(conversations)} replies")
    if warning := warning_for_many(prompts):
        run.log(warning, "WARNING")


@stage("rule")
def rule(judging: Judging, model: Judge) -> list[Ruling]:
    """Get the missing verdicts, and return every verdict that this judge has ever given."""
    run = current()
    judge_runs = run.ledger.judge_runs
    judge_runs.update(judging.id, judge=model.name)
    cases = judge_work.open_cases(run.context, judging, model.name)
    total = sum(len(case.pairs) for case in cases)
    done = count(1)

    def save(ruling: Ruling) -> None:
        judge_runs.save_ruling(model.name, ruling)
        run.report(f"{next(done):,} of {total:,} verdicts")

    model.rule(cases, save, run)
    return judge_runs.rulings(model.name)


@stage("rate")
def rate(judge_name: str, rulings: list[Ruling]) -> str:
    """Publish the judge's leaderboard, and return a summary of its consistency."""
    rows = [(each.a, each.b, each.score, each.conversation) for each in rulings]
    votes = pd.DataFrame(rows, columns=["a", "b", "score", "conversation"]).dropna()
    standings = ranked(Ratings(votes).standings())
    current().ledger.leaderboards.publish(judge_board_name(judge_name), standings, len(votes))
    publish_standings("model-judged", standings, "Model-judged ratings (no human votes)")
    return str(Consistency.of(rulings))


def _no_longer_deployed(judging: Judging) -> Conflict:
    deployed = current().ledger.submissions.ids_with_status(Status.DEPLOYED)
    gone = ", ".join(name for name in judging.submissions if name not in deployed)
    return Conflict(f"{gone or 'A submission'} is no longer deployed.", "Judge without it.")


def _run_for(submission: Submission) -> ActiveRun:
    """A copy of the run that also logs to the submission, and names it in its progress."""
    run = current()

    def on_progress(detail: str) -> None:
        run.on_progress(f"{submission.id}: {detail}")

    return replace(run.for_submission(submission), on_progress=on_progress)
