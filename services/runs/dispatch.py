"""Every call that Paddock makes to Prefect's API about flow runs."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, NamedTuple, cast
from uuid import UUID

import httpx
from prefect import get_client
from prefect.artifacts import create_link_artifact, create_table_artifact
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun, State, StateType
from prefect.client.schemas.filters import FlowRunFilter
from prefect.context import FlowRunContext
from prefect.deployments import run_deployment
from prefect.events import emit_event
from prefect.exceptions import ObjectNotFound

from domain.deployment.resources import LOCAL_GPU_CLASS
from domain.errors import NotFound, Outage, PaddockError, explain, first_line
from services.runs.deployments import DEFAULT

CREATED = "paddock.submission.created"
# In Prefect's UI. Without the /v2, a deep link opens the old UI, whichever is the default.
RUN_PATH = "/v2/runs/flow-run"

_UNFINISHED = [StateType.SCHEDULED, StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]
_REINSTALL = "Restart `paddock up`, or on a cluster run `paddock cluster install`."
_background = ThreadPoolExecutor(4)


class RunRequest(NamedTuple):
    flow: str
    label: str  # the run's tag, and the end of its name
    parameters: Mapping[str, object]
    gpu_class: str = ""  # chooses among a GPU flow's deployments


def emit_created(submission_id: str) -> None:
    """Emit the event whose trigger starts `deploy`."""
    resource = {
        "prefect.resource.id": f"paddock.submission.{submission_id}",
        "prefect.resource.name": submission_id,
    }
    emit_event(CREATED, resource, payload={"submission_id": submission_id})


def start(
    request: RunRequest,
    idempotency_key: str | None = None,
    at: datetime | None = None,
    as_subflow: bool = False,
) -> UUID:
    """Start a flow without waiting for it. Prefect cancels a subflow along with its parent."""
    deployment = DEFAULT if request.gpu_class in ("", LOCAL_GPU_CLASS) else request.gpu_class
    with reaching_prefect():
        run = run_deployment(
            f"{request.flow}/{deployment}",
            parameters=dict(request.parameters),
            flow_run_name=f"{request.flow} {request.label}",
            tags=[request.label],
            idempotency_key=idempotency_key,
            scheduled_time=at,
            timeout=0,
            as_subflow=as_subflow,
        )
    return cast(FlowRun, run).id


def start_scheduled(flow: str, reason: str) -> UUID:
    """Start `reconcile` or `leaderboard` ahead of its schedule."""
    return start(RunRequest(flow, reason, {}))


def in_background(call: Callable[[], object], on_error: Callable[[PaddockError], None]) -> None:
    """Call Prefect without delaying or failing the request. The work is already in the ledger."""

    def attempt() -> None:
        try:
            call()
        except Exception as error:
            on_error(explain(error))

    if FlowRunContext.get():  # A flow's process may exit before a thread would finish.
        attempt()
    else:
        _background.submit(attempt)


def publish_table(key: str, rows: list[dict[str, Any]], description: str) -> None:
    """Show a table in Prefect's UI. The ledger has the result, so a failure is ignored."""
    with suppress(PaddockError), reaching_prefect():
        create_table_artifact(rows, key.replace("_", "-"), description)


def publish_link(run_id: UUID, text: str) -> None:
    """Link the current run to another in Prefect's UI."""
    with suppress(PaddockError), reaching_prefect():
        create_link_artifact(f"{RUN_PATH}/{run_id}", text, description=text)


def read(run_id: UUID) -> FlowRun:
    with _client() as client:
        try:
            return client.read_flow_run(run_id)
        except ObjectNotFound:
            raise NotFound("The run has been deleted in Prefect.") from None


def state_of(run_id: UUID) -> State | None:
    """None if Prefect does not know the run, as after a restore."""
    with suppress(NotFound):
        return read(run_id).state
    return None


def update(run_id: UUID, **fields: Any) -> None:
    with _client() as client:
        client.update_flow_run(run_id, **fields)


def force_state(run_id: UUID, state: State) -> None:
    with _client() as client:
        client.set_flow_run_state(run_id, state, force=True)


def delete(run_id: UUID) -> None:
    with _client() as client, suppress(ObjectNotFound):
        client.delete_flow_run(run_id)


def unfinished() -> dict[str, list[FlowRun]]:
    """The deployments' runs that have not ended, by flow."""
    which = FlowRunFilter.model_validate({"state": {"type": {"any_": _UNFINISHED}}})
    runs: list[FlowRun] = []
    with _client() as client:
        while page := client.read_flow_runs(flow_run_filter=which, offset=len(runs)):
            runs += page
        flows = client.read_flows()
    return {
        flow.name: [run for run in runs if run.flow_id == flow.id and run.deployment_id]
        for flow in flows
    }


@contextmanager
def reaching_prefect() -> Iterator[None]:
    """Translate Prefect's errors. Only a transport error or a 5xx is an outage, and retried."""
    try:
        yield
    except ObjectNotFound:
        raise PaddockError("A deployment is missing in Prefect.", _REINSTALL) from None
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


@contextmanager
def _client() -> Iterator[SyncPrefectClient]:
    with reaching_prefect(), get_client(sync_client=True) as client:
        yield client
