"""The two decorators that make flows and stages, so that each only states its own work."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Annotated, Any, ParamSpec, TypeVar

from prefect import Flow, flow, get_client, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import FlowRun, State
from prefect.runtime import flow_run
from prefect.states import Cancelled as CancelledState
from prefect.states import Completed
from pydantic import Field

from blocks.settings import Settings
from domain.errors import (
    Cancelled,
    Interrupted,
    NotFound,
    Outage,
    PaddockError,
    Unavailable,
    explain,
)
from domain.submission.lifecycle import Failure, Status
from domain.submission.submission import Outcome
from flows.support import log_filter, recovery
from services.context import Context
from services.runs import dispatch
from services.runs.run import Job, current

P = ParamSpec("P")
R = TypeVar("R")

SubmissionId = Annotated[
    str, Field(title="Submission id", description="As `paddock list` shows it.")
]

log_filter.drop_expected_tracebacks()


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
                retry_condition_fn=lambda _, __, state: _will_pass(state.data),
            )(recorded)(*args, **kwargs)

        return as_task

    return decorate


def submission_flow(acts_on: Collection[Status]) -> Callable[[Callable[P, None]], Flow[P, Any]]:
    """A flow whose first parameter is a submission's id. Running it twice does no harm."""

    def decorate(work: Callable[P, None]) -> Flow[P, Any]:
        name = work.__name__

        @wraps(work)
        def run(*args: P.args, **kwargs: P.kwargs) -> State:
            try:
                with _job(name) as job:
                    if job.submission.status in acts_on:
                        return _perform(job, lambda: work(*args, **kwargs))
                    job.ledger.runs.drop_run(job.submission.id, job.flow)
                    message = f"{job.submission.id} is {job.submission.status}."
                    return Completed(name="Skipped", message=message)
            except PaddockError as error:
                return recovery.state_of(error)

        def ended(flow: Flow[..., Any], flow_run: FlowRun, state: State) -> None:
            """The run may have had no chance to tell the ledger. Nobody may wait for it."""
            context, run_id = Context.configured(Settings.load()), str(flow_run.id)
            with suppress(Outage, NotFound):  # `reconcile` will notice.
                context.ledger.locks.revoke(run_id)
                submission = context.ledger.submissions.get(flow_run.parameters["submission_id"])
                run_name = submission.run_name(name, flow_run.work_pool_name)
                recovery.settle(context, submission, run_name, run_id, recovery.cause_of(state))

        return flow(
            name=name,
            flow_run_name=name + " {submission_id}",
            on_failure=[ended],
            on_crashed=[ended],
            on_cancellation=[ended],
        )(run)

    return decorate


def publish(kind: str, rows: list[dict[str, Any]]) -> None:
    """Show a result in the Prefect UI, as an artifact of this run."""
    submission_id = current().submission.id
    key = f"{submission_id}-{kind}".replace("_", "-")
    dispatch.publish(rows, key, description=f"`{submission_id}`: {kind}")


@contextmanager
def _job(name: str) -> Iterator[Job]:
    """One run of a flow at a time, for each submission."""
    submission_id = flow_run.parameters["submission_id"]
    with dispatch.reaching_prefect(), get_client(sync_client=True) as client:
        context = Context.load()
        client.update_flow_run(flow_run.id, tags={*flow_run.tags, submission_id})
        pool = client.read_flow_run(flow_run.id).work_pool_name
    turn = context.ledger.locks.hold(f"{name}:{pool}:{submission_id}", f"another {name} run")
    with recovery.heartbeat(context), turn:
        submission = context.ledger.submissions.get(submission_id)
        yield Job(context, submission, name, flow_run.id, get_run_logger(), pool)


def _perform(job: Job, work: Callable[[], None]) -> State:
    runs = job.ledger.runs
    job.begin()
    try:
        with job.active():
            work()
    except Cancelled as error:
        runs.end_run(flow_run.id, Outcome.CANCELLED, None)
        return CancelledState(message=str(error))
    except Exception as raised:
        cause = explain(raised)
        recovery.settle(job.context, job.submission, job.flow, flow_run.id, cause)
        return recovery.state_of(cause, str(Failure.of(cause, job.flow)))
    runs.end_run(flow_run.id, Outcome.COMPLETED, None)
    return Completed()


def _will_pass(error: object) -> bool:
    """A replica that has died needs more than a retry of the stage."""
    return isinstance(error, Unavailable) and not isinstance(error, Interrupted)
