"""generate and store replies, a submission at a time → rule on each pair → rate"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, count
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from prefect import Flow, flow, get_client, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import FlowRun, State
from prefect.runtime import flow_run
from prefect.states import Completed
from pydantic import Field

from blocks.settings import Settings
from domain.arena.ratings import Ratings
from domain.arena.standing import ranked
from domain.chat.conversation import Conversation
from domain.errors import Cancelled, Conflict, Outage, PaddockError, explain
from domain.evaluation.judging import (
    Consistency,
    Judging,
    JudgingRequest,
    Ruling,
    board_of,
    seed_of,
)
from domain.formats.conversation_file import read_conversations
from domain.submission.lifecycle import Failure
from domain.submission.submission import ADMIN, Outcome
from flows.leaderboard import publish_table
from flows.support import recovery
from flows.support.decorators import stage
from flows.support.replica_tasks import awake
from services.context import Context
from services.evaluation import judge_requests as judgings
from services.evaluation.judge_models import BATCH, Case, Judge, judge_of
from services.runs.run import Job, current, throttled
from services.serving.chat import reply
from services.serving.replicas import Replicas


def _progress(context: Context, judging: Judging) -> Callable[[str], None]:
    return throttled(lambda detail: context.ledger.judge_runs.update(judging.id, detail=detail))


def _ended_unrecorded(flow: Flow[..., Any], flow_run: FlowRun, state: State) -> None:
    context, name = Context.configured(Settings.load()), flow_run.parameters.get("judging_id")
    context.ledger.locks.revoke(str(flow_run.id))
    context.ledger.runs.end_run(str(flow_run.id), Outcome.FAILED, None)
    if state.name != recovery.BURIED and name in context.ledger.judge_runs.unfinished():
        _fail(context, name, recovery.cause_of(state))


@flow(
    on_failure=[_ended_unrecorded],
    on_crashed=[_ended_unrecorded],
    on_cancellation=[_ended_unrecorded],
)
def judge(
    submissions: Annotated[
        list[str] | None, Field(description="Their ids. By default, all that are deployed.")
    ] = None,
    conversations: Annotated[
        str, Field(description="A file on the platform's machine. By default, built-in ones.")
    ] = "",
    judge_repo: Annotated[str, Field(description="A reward model, in place of the setting.")] = "",
    judging_id: Annotated[str, Field(description="Or go on with this earlier judging.")] = "",
) -> State:
    """Let a model judge submissions against each other. Whatever is stored is not done again."""
    context = Context.load()
    try:
        judging_id = judging_id or _record(context, submissions or [], conversations, judge_repo).id
        judging = context.ledger.judge_runs.get(judging_id)
        with recovery.heartbeat(context), context.ledger.locks.hold("judge", "another judge run"):
            context.ledger.judge_runs.update(judging.id, outcome=Outcome.RUNNING, failure=None)
            bench = judge_of(context, judging, _progress(context, judging))
            generated = [gather_replies(context, judging, name) for name in judging.submissions]
            message = (
                rate(context, rule(context, judging, bench, generated)) if bench else "No judge."
            )
            context.ledger.judge_runs.update(judging.id, outcome=Outcome.COMPLETED, detail="")
    except Exception as error:
        cause = explain(error)
        return recovery.state_of(cause, str(_fail(context, judging_id, cause)))
    return Completed(message=message)


def gather_replies(context: Context, judging: Judging, submission_id: str) -> str:
    stored, report = context.ledger.judge_runs.replies(submission_id), _progress(context, judging)
    due = [
        item
        for item in context.ledger.judge_runs.conversations(judging).items()
        if item[0] not in stored
    ]
    submission = context.ledger.submissions.get(submission_id)
    job = Job(context, submission, "judge", flow_run.id, get_run_logger())
    job.also_report = lambda detail: report(f"{submission_id}: {detail}")
    try:
        for start in range(0, len(due), BATCH):
            submission.require_deployed()
            specs = [context.replica_spec(serving) for serving in submission.planned.replicas]
            with job.active(), job.heavy_turn(), awake(specs) as replicas:
                generate(replicas, due[start : start + BATCH], start, len(due))
    except Cancelled:
        raise Conflict(f"{submission_id} is no longer deployed.", "Judge without it.") from None
    return submission_id


@stage("generate")
def generate(
    replicas: Replicas, batch: list[tuple[str, Conversation]], done: int, total: int
) -> None:
    job = current()
    judgings, submission = job.ledger.judge_runs, job.submission
    stored = judgings.replies(submission.id)  # A retry of this stage finds some.

    def ask(item: tuple[str, Conversation]) -> None:
        key, conversation = item
        if key not in stored:
            text = reply(replicas, submission, conversation, seed_of(key)).model_output
            judgings.save_reply(submission.id, key, text)

    with ThreadPoolExecutor(job.settings.score_concurrency) as pool:
        for number, _ in enumerate(pool.map(ask, batch), start=done + 1):
            job.report(f"{number} of {total} replies")


@task(task_run_name="rule", cache_policy=NO_CACHE)
def rule(context: Context, judging: Judging, bench: Judge, names: list[str]) -> str:
    """Gives the judge's name."""
    store, report = context.ledger.judge_runs, _progress(context, judging)
    store.update(judging.id, judge=bench.name)
    earlier = store.rulings(bench.name)  # One that could not be read gets another try.
    made = {(each.conversation, each.a, each.b) for each in earlier if each.score is not None}
    replies = {name: store.replies(name) for name in names}
    cases = [
        Case(key, conversation, {name: replies[name][key] for name in names}, pairs)
        for key, conversation in store.conversations(judging).items()
        if (pairs := [pair for pair in combinations(sorted(names), 2) if (key, *pair) not in made])
    ]
    total, done = sum(len(case.pairs) for case in cases), count(1)

    def save(ruling: Ruling) -> None:
        store.save_ruling(bench.name, ruling)
        report(f"{next(done):,} of {total:,} verdicts")

    bench.rule(cases, save, report)
    return bench.name


@task(task_run_name="rate", cache_policy=NO_CACHE)
def rate(context: Context, name: str) -> str:
    """All that this judge has ever ruled makes up its leaderboard."""
    rulings = context.ledger.judge_runs.rulings(name)
    read = [(each.a, each.b, each.score, each.conversation) for each in rulings]
    votes = pd.DataFrame(read, columns=["a", "b", "score", "conversation"]).dropna()
    standings = ranked(Ratings(votes).standings())
    context.ledger.leaderboards.publish(board_of(name), standings, len(votes))
    publish_table("model-judged", standings, "Model-judged ratings, apart from people's votes")
    return str(Consistency.of(rulings))


def _record(context: Context, submissions: list[str], file: str, repo: str) -> Judging:
    read = read_conversations(Path(file).read_bytes(), file) if file else []
    fields = {"submissions": submissions, "conversations": read, "judge_repo": repo or None}
    judging = judgings.record(context, JudgingRequest.parse(fields), ADMIN)
    with get_client(sync_client=True) as client:
        parameters = {"judging_id": judging.id}  # for the hooks, if this process is killed
        client.update_flow_run(flow_run.id, name=f"judge {judging.id}", parameters=parameters)
    return judging


def _fail(context: Context, judging_id: str, error: PaddockError) -> Failure:
    failure = Failure.of(error, "judge")
    if not isinstance(error, Outage):  # Then it stays open, and `reconcile` starts it again.
        context.ledger.judge_runs.update(
            judging_id, outcome=Outcome.FAILED, failure=failure.model_dump()
        )
    return failure
