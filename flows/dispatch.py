"""Sets flows going through Prefect."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas import FlowRun
from prefect.deployments import run_deployment
from prefect.events import emit_event

from domain.errors import Unavailable, first_line
from domain.submission import Submission

CREATED = "paddock.submission.created"


def announce(submission: Submission) -> None:
    """Emit the event whose trigger starts `deploy`."""
    resource = {
        "prefect.resource.id": f"paddock.submission.{submission.id}",
        "prefect.resource.name": submission.id,
    }
    emit_event(CREATED, resource, payload={"submission_id": submission.id})


def start(flow: str, submission_id: str, once: str | None = None) -> UUID:
    """Start a flow without waiting. Calls with the same `once` get the same run."""
    parameters: dict[str, object] = {"submission_id": submission_id}
    if flow == "teardown":  # The status was changed already, and may have changed again.
        parameters["only_leftovers"] = True
    return _run(flow, submission_id, parameters, once)


def start_judging(judging_id: str) -> None:
    _run("judge", judging_id, {"judging_id": judging_id}, None)


def _run(flow: str, subject: str, parameters: dict[str, object], once: str | None) -> UUID:
    with _reaching_prefect():
        run = run_deployment(
            f"{flow}/default",
            parameters=parameters,
            flow_run_name=f"{flow} {subject}",
            tags=[subject],
            idempotency_key=once,
            timeout=0,
            as_subflow=False,  # A subflow would end with its parent, though others wait for it.
        )
    return cast(FlowRun, run).id


def start_due(submission: Submission) -> None:
    """Start the flows that follow from the status that the submission has just entered."""
    for flow in submission.due:
        start(flow, submission.id, once=f"{submission.id}/{submission.attempt}/{submission.status}")


def has_ended(run_id: UUID) -> bool:
    with _reaching_prefect(), get_client(sync_client=True) as client:
        state = client.read_flow_run(run_id).state
    return bool(state and state.is_final())


@contextmanager
def _reaching_prefect() -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, RuntimeError) as error:
        raise Unavailable(f"Prefect cannot be reached: {first_line(error)}") from error
