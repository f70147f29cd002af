"""Sets flows going through Prefect."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, cast
from uuid import UUID

import httpx
from prefect import get_client
from prefect.artifacts import create_table_artifact
from prefect.client.schemas import FlowRun, StateType
from prefect.client.schemas.filters import FlowRunFilter
from prefect.context import FlowRunContext
from prefect.deployments import run_deployment
from prefect.events import emit_event
from prefect.exceptions import ObjectNotFound

from domain.deployment.resources import LOCAL_GPU_CLASS
from domain.errors import NotFound, Outage, PaddockError, explain, first_line
from domain.submission.submission import Run, Submission
from services.runs.deployments import DEFAULT, needs_gpu

CREATED = "paddock.submission.created"
_UNFINISHED = [StateType.SCHEDULED, StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]
_REINSTALL = "Restart `paddock up`, or on a cluster run `paddock cluster install`."

_background = ThreadPoolExecutor(4)


def announce(submission: Submission) -> None:
    """Emit the event whose trigger starts `deploy`."""
    resource = {
        "prefect.resource.id": f"paddock.submission.{submission.id}",
        "prefect.resource.name": submission.id,
    }
    emit_event(CREATED, resource, payload={"submission_id": submission.id})


def start(
    run_name: str,
    submission: Submission,
    idempotency_key: str | None = None,
    at: datetime | None = None,
) -> UUID:
    """Start a flow without waiting. Calls with the same `idempotency_key` get the same run."""
    flow, _, gpu_class = run_name.partition("@")
    if needs_gpu(flow):
        gpu_class = gpu_class or submission.single.plan.gpu_class
    parameters: dict[str, object] = {"submission_id": submission.id}
    if flow == "teardown":  # The status was changed already, and may have changed again.
        parameters["only_leftovers"] = True
    return _run(flow, _deployment(gpu_class), submission.id, parameters, idempotency_key, at)


def start_queued(submission: Submission, run: Run) -> UUID:
    """Whoever starts this entry of the ledger's queue, however often, gets the same run."""
    key = f"{submission.id}/{submission.attempt}/{run.flow}/{run.due}"
    return start(run.flow, submission, key, at=run.due)


def start_judging(judging_id: str) -> None:
    _run("judge", DEFAULT, judging_id, {"judging_id": judging_id})


def start_training(version: int, gpu_class: str) -> None:
    _run("train-reward", _deployment(gpu_class), f"v{version}", {"version": version})


def start_scheduled(flow: str, reason: str) -> UUID:
    """Start `reconcile` or `leaderboard` ahead of its schedule."""
    return _run(flow, DEFAULT, reason, {})


def in_background(start: Callable[[], object], failed: Callable[[PaddockError], None]) -> None:
    """The ledger holds what is due, so no request waits for Prefect, or fails with it."""

    def attempt() -> None:
        try:
            start()
        except Exception as error:
            failed(explain(error))

    if FlowRunContext.get():  # Its process may end before a thread would.
        attempt()
    else:
        _background.submit(attempt)


def _deployment(gpu_class: str) -> str:
    return DEFAULT if gpu_class in ("", LOCAL_GPU_CLASS) else gpu_class


def _run(
    flow: str,
    deployment: str,
    subject: str,
    parameters: dict[str, object],
    idempotency_key: str | None = None,
    at: datetime | None = None,
) -> UUID:
    with reaching_prefect():
        run = run_deployment(
            f"{flow}/{deployment}",
            parameters=parameters,
            flow_run_name=f"{flow} {subject}",
            tags=[subject],
            idempotency_key=idempotency_key,
            scheduled_time=at,
            timeout=0,
            as_subflow=False,  # A subflow would end with its parent, though others wait for it.
        )
    return cast(FlowRun, run).id


def publish(rows: list[dict[str, Any]], key: str, description: str) -> None:
    """Show a table in Prefect's UI. The ledger has the result, so no work fails for this."""
    with suppress(PaddockError), reaching_prefect():
        create_table_artifact(rows, key, description)


def read(run_id: UUID) -> FlowRun:
    with reaching_prefect(), get_client(sync_client=True) as client:
        try:
            return client.read_flow_run(run_id)
        except ObjectNotFound:
            raise NotFound("The run has been deleted in Prefect.") from None


def unfinished() -> dict[str, list[FlowRun]]:
    """The runs of each flow that have yet to end."""
    which = FlowRunFilter.model_validate({"state": {"type": {"any_": _UNFINISHED}}})
    found: list[FlowRun] = []
    with reaching_prefect(), get_client(sync_client=True) as client:
        while page := client.read_flow_runs(flow_run_filter=which, offset=len(found)):
            found += page
        return {
            flow.name: [run for run in found if run.flow_id == flow.id and run.deployment_id]
            for flow in client.read_flows()
        }


@contextmanager
def reaching_prefect() -> Iterator[None]:
    """Only a transport error or a 5xx is an outage. Waiting would not help with anything else."""
    try:
        yield
    except ObjectNotFound:
        raise PaddockError("Prefect lacks a deployment of Paddock's.", _REINSTALL) from None
    except (httpx.HTTPError, RuntimeError) as raised:
        # Prefect's check of the server's version wraps its error in a RuntimeError.
        error = raised.__cause__ if isinstance(raised, RuntimeError) else raised
        if isinstance(error, httpx.TransportError):
            raise Outage(f"Prefect cannot be reached: {first_line(error)}") from raised
        if not isinstance(error, httpx.HTTPStatusError):
            raise
        cause = f"Prefect answered {error.response.status_code} to {error.request.url.path}."
        if error.response.is_server_error:
            raise Outage(cause) from raised
        raise PaddockError(cause, "`paddock doctor` checks Prefect.") from raised
