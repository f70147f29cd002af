"""The decorators for flows. They add a heartbeat, a lock and crash recovery."""

import inspect
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from enum import StrEnum
from functools import partial, wraps
from typing import Annotated, Any, Literal, ParamSpec
from uuid import UUID

from prefect import Flow, flow, get_run_logger
from prefect.client.schemas import FlowRun, State
from prefect.runtime import flow_run
from prefect.states import Cancelled as CancelledState
from prefect.states import Completed
from pydantic import Field

from domain.errors import Cancelled, NotFound, Outage, explain
from domain.submission.lifecycle import Failure, Status
from domain.submission.submission import Outcome
from flows.support import log_filter, recovery
from services.context import Context
from services.runs import dispatch
from services.runs.run import ActiveRun
from services.runs.subjects import Subject, SubmissionSubject

P = ParamSpec("P")
Work = Callable[P, str | None]  # A flow's body may return a message for Prefect's UI.

SubmissionId = Annotated[
    str, Field(title="Submission id", description="As `paddock list` shows it.")
]

log_filter.drop_expected_tracebacks()


def paddock_flow(
    subject_type: type[Subject] | None = None,
    *,
    acts_on: Collection[StrEnum] | None = None,
    from_form: Callable[..., object] | None = None,
    if_running: Literal["wait", "skip", "proceed"] = "wait",
    run_name: str | None = None,
) -> Callable[[Work[P]], Flow[P, State]]:
    """Make a flow that has a heartbeat, runs under a lock, and ends without a traceback.

    subject_type: what it works on. The ledger then tracks the run and restarts it after a crash.
    acts_on: the run is skipped unless the subject has one of these statuses.
    from_form: creates the subject for a run started in Prefect's UI without one. Returns its key.
    if_running: what to do while another run of the flow holds its lock.
    """

    def decorate(work: Work[P]) -> Flow[P, State]:
        name = work.__name__.replace("_", "-")

        def perform(run: ActiveRun, parameters: dict[str, Any]) -> State:
            if subject_type is None:
                with _flow_lock(run, name, if_running):
                    return _run(run, None, partial(work, **parameters))

            given = parameters[subject_type.parameter]
            if from_form and not given:
                key = from_form(run.context, **parameters)
                parameters = {}
            else:
                key = subject_type.real_key(run.context, given)
            if key != given:
                parameters = {**parameters, subject_type.parameter: key}
                # The crash hook finds the subject through the run's parameters.
                dispatch.update(UUID(run.id), parameters=parameters)
            _label(run, subject_type.label_of(key))
            with _flow_lock(run, subject_type.lock_name(name, key, run.pool), if_running):
                subject = subject_type.load(run.context, name, key, run.pool)
                if acts_on is not None and subject.status not in acts_on:
                    subject.state.cancel_queued()
                    return _skipped(f"{subject.label} is {subject.status}.")
                return _run(subject.attach(run), subject, partial(work, **parameters))

        @wraps(work)
        def run_flow(*args: P.args, **kwargs: P.kwargs) -> State:
            parameters = inspect.signature(work).bind(*args, **kwargs).arguments
            try:
                pool = dispatch.read(UUID(flow_run.id)).work_pool_name
                run = ActiveRun(Context.load(), name, flow_run.id, get_run_logger(), pool)
                with recovery.heartbeat(run):
                    return perform(run, parameters)
            except Cancelled:
                return _skipped(f"Another {name} run is in progress.")
            except Exception as error:
                return recovery.failed_state(explain(error))

        def after_bad_end(flow: Flow[..., Any], flow_run: FlowRun, state: State) -> None:
            """Record a failed, crashed or cancelled run's end, in case the run could not."""
            context = Context.load()
            with suppress(Outage, NotFound):  # `reconcile` will find the run.
                context.ledger.locks.revoke(str(flow_run.id))
                if from_form:  # The run may have changed its parameters since the runner read them.
                    flow_run = dispatch.read(flow_run.id)
                if subject_type and (key := flow_run.parameters.get(subject_type.parameter)):
                    subject = subject_type.load(context, name, key, flow_run.work_pool_name)
                    recovery.restart_or_fail(subject, str(flow_run.id), recovery.cause_of(state))

        return flow(
            name=name,
            flow_run_name=run_name,
            on_failure=[after_bad_end],
            on_crashed=[after_bad_end],
            on_cancellation=[after_bad_end],
        )(run_flow)

    return decorate


def submission_flow(acts_on: Collection[Status]) -> Callable[[Work[P]], Flow[P, State]]:
    """A flow with a `submission_id`. `current().submission` is that submission."""
    return paddock_flow(SubmissionSubject, acts_on=acts_on)


def _run(run: ActiveRun, subject: Subject | None, work: Callable[[], str | None]) -> State:
    if subject:
        subject.state.begin(run.id)
    try:
        with run.active():
            message = work()
    except Cancelled as error:
        if subject:
            subject.state.end(run.id, Outcome.CANCELLED)
        return CancelledState(message=str(error))
    except Exception as raised:
        cause = explain(raised)
        if subject:
            recovery.restart_or_fail(subject, run.id, cause)
        return recovery.failed_state(cause, str(Failure.of(cause, run.flow)))
    finally:
        run.aborted.set()  # After a signal, submitted stages may still be running.
    if subject:
        subject.state.end(run.id, Outcome.COMPLETED)
    return Completed(message=message)


def _flow_lock(run: ActiveRun, name: str, if_running: str) -> AbstractContextManager[None]:
    if if_running == "proceed":
        return nullcontext()
    hold = run.ledger.locks.hold_if_free if if_running == "skip" else run.ledger.locks.hold
    return hold(name, f"another {run.flow} run")


def _label(run: ActiveRun, label: str) -> None:
    """Name and tag a run that a trigger or Prefect's form started, as `dispatch.start` would."""
    if label not in flow_run.tags:
        dispatch.update(UUID(run.id), name=f"{run.flow} {label}", tags=[*flow_run.tags, label])


def _skipped(message: str) -> State:
    return Completed(name="Skipped", message=message)
