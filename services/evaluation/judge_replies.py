"""Generates and diagnoses the replies that a judge run needs, and stores them."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime

from domain.chat.truncation import warning_for_many
from domain.errors import EndpointDown, EndpointFailure
from domain.evaluation.exchange import StoredReply, Timing
from domain.evaluation.judging import conversation_seed
from services.evaluation.diagnosis import Diagnoser
from services.evaluation.judge_work import Batch
from services.evaluation.transcripts import Transcripts
from services.runs.run import ActiveRun
from services.serving.chat import reply
from services.serving.replicas import await_for_run, start_for_run


def generate_batch(run: ActiveRun, batch: Batch) -> None:
    """Each reply is stored as it arrives, since it may have cost money."""
    judge_runs = run.ledger.judge_runs
    submission = batch.submission
    # A retry of this batch skips what it has stored.
    earlier = judge_runs.replies(submission.id)
    new = [key for key in batch.conversations if key not in earlier]
    # Some requests always fail. Several in a row look like an outage, so they go last.
    retried = [key for key in batch.conversations if key in earlier and earlier[key].failure]
    keys = new + retried
    specs = run.context.replica_specs(submission)
    with ExitStack() as held_slots:
        start_for_run(run, specs, held_slots, batch.keep_awake)
        replicas = await_for_run(run, specs)

        def ask(key: str) -> StoredReply:
            run.check_cancelled()
            began = time.perf_counter()
            try:
                answer = reply(
                    replicas, submission, batch.conversations[key], conversation_seed(key)
                )
            except EndpointFailure as error:
                if isinstance(error, EndpointDown) and key in new:  # The others would fail too.
                    raise EndpointDown(f"{submission.id}: {error.cause}", error.remedy) from None
                stored = StoredReply(failure=error.cause, timestamp=datetime.now(UTC))
            else:
                seconds = time.perf_counter() - began
                timing = Timing(seconds=seconds, concurrency=batch.concurrency, shared=batch.shared)
                stored = StoredReply.of(answer, timing, datetime.now(UTC))
            judge_runs.save_replies(submission.id, {key: stored})
            return stored

        done = []
        with ThreadPoolExecutor(batch.concurrency) as pool:
            for stored in pool.map(ask, keys):
                done.append(stored)
                run.report(f"{len(keys) - len(done) + batch.remaining:,} replies to go")
    if warning := warning_for_many([each.truncated for each in done if not each.failure]):
        run.log(warning, "WARNING")


def diagnose_replies(run: ActiveRun, transcripts: Transcripts) -> None:
    """Replies that older detectors diagnosed are diagnosed again, so that all are treated alike."""
    diagnoser = Diagnoser(run.settings, run.report)
    method = {"diagnosed_by": diagnoser.version, "unchecked": diagnoser.unchecked}
    for contestant in transcripts.judging.submissions:
        steps = [
            step
            for start in transcripts.conversations
            for step in transcripts.steps(contestant, start)
            if not step.reply.failure and step.reply.diagnosed_by != diagnoser.version
        ]
        replies = [(step.conversation, step.reply.text, None) for step in steps]
        diagnosed = {
            step.key: step.reply.model_copy(update=method | {"defects": defects})
            for step, defects in zip(steps, diagnoser.defects(replies, run.report), strict=True)
        }
        run.ledger.judge_runs.save_replies(contestant, diagnosed)
