"""Sets flows going through Prefect."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, cast
from uuid import UUID

import httpx
from prefect import get_client
from prefect.artifacts import create_table_artifact
from prefect.client.schemas import FlowRun
from prefect.deployments import run_deployment
from prefect.events import emit_event
from prefect.exceptions import ObjectNotFound

from domain.errors import Outage, first_line
from domain.resources import LOCAL_GPU_CLASS
from domain.submission import Submission
from flows.deployments import DEFAULT, needs_gpu

CREATED = "paddock.submission.created"


def announce(submission: Submission) -> None:
    """Emit the event whose trigger starts `deploy`."""
    resource = {
        "prefect.resource.id": f"paddock.submission.{submission.id}",
        "prefect.resource.name": submission.id,
    }
    emit_event(CREATED, resource, payload={"submission_id": submission.id})


def start(
    run_name: str, submission: Submission, once: str | None = None, at: datetime | None = None
) -> UUID:
    """Start a flow without waiting. Calls with the same `once` get the same run."""
    flow, _, gpu_class = run_name.partition("@")
    if needs_gpu(flow):
        gpu_class = gpu_class or submission.single.plan.gpu_class
    parameters: dict[str, object] = {"submission_id": submission.id}
    if flow == "teardown":  # The status was changed already, and may have changed again.
        parameters["only_leftovers"] = True
    return _run(flow, _deployment(gpu_class), submission.id, parameters, once, at)


def start_once(run_name: str, submission: Submission) -> UUID:
    """Once for the status that the submission is in."""
    return start(
        run_name, submission, f"{submission.id}/{submission.attempt}/{submission.status}/{run_name}"
    )


def start_judging(judging_id: str) -> None:
    _run("judge", DEFAULT, judging_id, {"judging_id": judging_id})


def start_training(version: int, gpu_class: str) -> None:
    _run("train-reward", _deployment(gpu_class), f"v{version}", {"version": version})


def start_reconcile() -> None:
    _run("reconcile", DEFAULT, "at start-up", {})


def _deployment(gpu_class: str) -> str:
    return DEFAULT if gpu_class in ("", LOCAL_GPU_CLASS) else gpu_class


def _run(
    flow: str,
    deployment: str,
    subject: str,
    parameters: dict[str, object],
    once: str | None = None,
    at: datetime | None = None,
) -> UUID:
    with reaching_prefect():
        run = run_deployment(
            f"{flow}/{deployment}",
            parameters=parameters,
            flow_run_name=f"{flow} {subject}",
            tags=[subject],
            idempotency_key=once,
            scheduled_time=at,
            timeout=0,
            as_subflow=False,  # A subflow would end with its parent, though others wait for it.
        )
    return cast(FlowRun, run).id


def start_due(submission: Submission) -> None:
    """Start the flows that follow from the status that the submission has just entered."""
    for flow in submission.due:
        start_once(flow, submission)


def publish(rows: list[dict[str, Any]], key: str, description: str) -> None:
    """Show a table in Prefect's UI. The ledger has the result, so no work fails for this."""
    with suppress(Outage), reaching_prefect():
        create_table_artifact(rows, key, description)


def read(run_id: UUID) -> FlowRun:
    with reaching_prefect(), get_client(sync_client=True) as client:
        return client.read_flow_run(run_id)


@contextmanager
def reaching_prefect() -> Iterator[None]:
    try:
        yield
    except ObjectNotFound:
        raise Outage(
            "Prefect lacks a deployment of Paddock's.",
            "On a cluster, run `paddock cluster install`.",
        ) from None
    except (httpx.HTTPError, RuntimeError) as error:
        raise Outage(f"Prefect cannot be reached: {first_line(error)}") from error
