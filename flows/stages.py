"""The two decorators that make flows and stages, so that each only states its own work."""

import logging
from collections.abc import Callable, Collection
from functools import wraps
from typing import Annotated, Any, ParamSpec, TypeVar

from prefect import Flow, flow, get_client, get_run_logger, task
from prefect.artifacts import create_table_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import FlowRun, State
from prefect.runtime import flow_run
from prefect.states import Cancelled as CancelledState
from prefect.states import Completed, Failed
from pydantic import Field

from blocks.settings import Settings
from domain.errors import Cancelled, PaddockError, Unavailable, explain
from domain.lifecycle import Failure, Status
from domain.submission import Outcome
from flows import quiet
from flows.job import Job, current
from flows.world import World

P = ParamSpec("P")
R = TypeVar("R")

SubmissionId = Annotated[
    str, Field(title="Submission id", description="As `paddock list` shows it.")
]
OnFailure = Callable[[Job, Failure], None]

quiet.drop_expected_tracebacks()

KILLED = PaddockError(
    "Its process was stopped or killed, most often for lack of memory.",
    "Check the machine's free memory, and try again.",
)


def cause_of(state: State) -> PaddockError:
    """Of a run that ended without a word in the ledger."""
    return PaddockError(str(state.message)) if state.is_failed() else KILLED


def stage(name: str, always: bool = False) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """A Prefect task that is timed, logged, and retried if its cause of failure will pass."""

    def decorate(work: Callable[P, R]) -> Callable[P, R]:
        @wraps(work)
        def recorded(*args: P.args, **kwargs: P.kwargs) -> R:
            with current().stage(name, always):
                return work(*args, **kwargs)

        @wraps(work)
        def as_task(*args: P.args, **kwargs: P.kwargs) -> R:
            delays = current().settings.retry_delays
            return task(
                name=name,
                task_run_name=name,
                cache_policy=NO_CACHE,
                retries=len(delays),
                retry_delay_seconds=delays or None,
                retry_condition_fn=lambda _, __, state: isinstance(state.data, Unavailable),
            )(recorded)(*args, **kwargs)

        return as_task

    return decorate


def _log_failure(job: Job, failure: Failure) -> None:
    job.log(str(failure), "ERROR")


def submission_flow(
    acts_on: Collection[Status], on_failure: OnFailure = _log_failure
) -> Callable[[Callable[P, None]], Flow[P, Any]]:
    """A flow whose first parameter is a submission's id. Running it twice does no harm."""

    def decorate(work: Callable[P, None]) -> Flow[P, Any]:
        name = work.__name__

        @wraps(work)
        def run(*args: P.args, **kwargs: P.kwargs) -> State:
            world, submission_id = World.load(), flow_run.parameters["submission_id"]
            with get_client(sync_client=True) as client:
                client.update_flow_run(flow_run.id, tags={*flow_run.tags, submission_id})
                pool = client.read_flow_run(flow_run.id).work_pool_name
            with world.ledger.locks.hold(f"{name}:{pool}:{submission_id}", f"another {name} run"):
                try:
                    submission = world.ledger.submissions.get(submission_id)
                except PaddockError as error:
                    return Failed(message=str(error))
                job = Job(world, submission, name, flow_run.id, get_run_logger(), pool)
                if submission.status not in acts_on:
                    world.ledger.journal.drop_run(submission_id, job.flow)
                    return Completed(
                        name="Skipped", message=f"{submission_id} is {submission.status}."
                    )
                return _perform(job, lambda: work(*args, **kwargs), on_failure)

        def ended_unrecorded(flow: Flow[..., Any], flow_run: FlowRun, state: State) -> None:
            """The run was killed, or failed before its job began. Nobody may wait for it."""
            world, run_id = World.configured(Settings.load()), str(flow_run.id)
            journal, submission_id = world.ledger.journal, flow_run.parameters["submission_id"]
            for run in journal.runs(submission_id):
                submission, pool = (
                    world.ledger.submissions.get(submission_id),
                    flow_run.work_pool_name,
                )
                job = Job(world, submission, name, run_id, logging.getLogger(), pool)
                if (
                    run.flow == job.flow
                    and run.outcome.open
                    and run.prefect_run_id in (run_id, None)
                ):
                    failure = Failure.of(cause_of(state), name)
                    job.begin()
                    on_failure(job, failure)
                    journal.end_run(run_id, Outcome.FAILED, failure)

        return flow(
            name=name,
            flow_run_name=name + " {submission_id}",
            on_failure=[ended_unrecorded],
            on_crashed=[ended_unrecorded],
            on_cancellation=[ended_unrecorded],
        )(run)

    return decorate


def publish(kind: str, rows: list[dict[str, Any]]) -> None:
    """Show a result in the Prefect UI, as an artifact of this run."""
    submission_id = current().submission.id
    key = f"{submission_id}-{kind}".replace("_", "-")
    create_table_artifact(rows, key, description=f"`{submission_id}`: {kind}")


def _perform(job: Job, work: Callable[[], None], on_failure: OnFailure) -> State:
    journal = job.ledger.journal
    job.begin()
    try:
        with job.active():
            work()
    except Cancelled as error:
        journal.end_run(flow_run.id, Outcome.CANCELLED, None)
        return CancelledState(message=str(error))
    except Exception as error:
        failure = Failure.of(explain(error), job.flow)
        on_failure(job, failure)
        journal.end_run(flow_run.id, Outcome.FAILED, failure)
        return Failed(message=str(failure))
    journal.end_run(flow_run.id, Outcome.COMPLETED, None)
    return Completed()
