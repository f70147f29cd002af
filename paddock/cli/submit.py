"""`paddock submit`, `submit-endpoint`, `blend` and `resubmit`"""

import os
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

from domain.errors import PaddockError
from domain.submission.endpoint import EndpointSpec
from domain.submission.grid import expand
from domain.submission.lifecycle import Status
from domain.submission.record import Record
from domain.submission.spec import Spec
from paddock.cli import display
from paddock.cli.options import (
    MODEL_HELP,
    JsonFlag,
    NoWaitFlag,
    SpecOption,
    SubmissionIdArg,
    connect,
    spec_fields,
)
from paddock.cli.progress import CTRL_C_HINT, follow_deploy, left_pending, watch
from paddock.cli.records import descriptions
from paddock.client import Client

KEY_VARIABLE = "PADDOCK_ENDPOINT_KEY"


def submit(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    spec: SpecOption = None,
    no_wait: NoWaitFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Submit a model and wait until it is deployed.

    Lists of values in --spec make a grid, with one submission per combination.
    """
    grid = expand(spec_fields(spec, model))
    for fields in grid:
        Spec.parse(fields)
    client = connect()
    records = _submit_all(client.submit, grid)
    _follow_all(client, records, no_wait, as_json)


def submit_endpoint(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="Its base URL, such as http://localhost:11434/v1.")
    ],
    model: Annotated[str, typer.Option(metavar="NAME", help="The server's name for the model.")],
    spec: SpecOption = None,
    no_wait: NoWaitFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Submit a model that an OpenAI-compatible server runs, such as production. Admins only.

    Its key is api_key in --spec, or else the variable PADDOCK_ENDPOINT_KEY.
    """
    fields = spec_fields(spec) | {"url": url, "model": model}
    if "api_key" not in fields and os.environ.get(KEY_VARIABLE):
        display.notice(f"Using the key in {KEY_VARIABLE}.", "dim")
        fields["api_key"] = os.environ[KEY_VARIABLE]
    grid = expand(fields)
    for point in grid:
        EndpointSpec.parse(point)
    client = connect()
    records = _submit_all(
        lambda point: Record(**client.call("POST", "/models/submit_endpoint", point)), grid
    )
    _follow_all(client, records, no_wait, as_json)


def blend(
    members: Annotated[
        list[str], typer.Argument(metavar="ID ID...", help="The submissions to blend.")
    ],
    reward: Annotated[
        bool, typer.Option("--reward", help="Query every member, and let a ranker pick the reply.")
    ] = False,
    spec: SpecOption = None,
    no_wait: NoWaitFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Submit a blend, in which each reply comes from a randomly chosen member."""
    fields = spec_fields(spec) | {"submissions": members}
    client = connect()
    path = "/models/submit_reward_blend" if reward else "/models/submit_blend"
    record = Record(**client.call("POST", path, fields))
    follow_deploy(client, record, no_wait, as_json)


def resubmit(
    submission_id: SubmissionIdArg,
    spec: SpecOption = None,
    no_wait: NoWaitFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Submit a copy of a submission, with the fields in --spec changed."""
    grid = expand(spec_fields(spec))
    client = connect()
    if len(grid) > 1:  # Validate first, so that one bad combination cannot leave half a grid.
        similar: Spec | EndpointSpec = Spec(model_repo="any/model")
        if client.info(submission_id).endpoint:
            similar = EndpointSpec(url="http://any", model="any")
        for overrides in grid:
            similar.with_overrides(overrides)
    records = _submit_all(partial(client.act, submission_id, "resubmit"), grid)
    _follow_all(client, records, no_wait, as_json)


def _submit_all(
    submit: Callable[[dict[str, Any]], Record], grid: list[dict[str, Any]]
) -> list[Record]:
    """Submit each spec. If one is rejected, list those that were already submitted."""
    records: list[Record] = []
    try:
        for fields in grid:
            records.append(submit(fields))
    except PaddockError:
        if records:
            display.notice(f"Submitted: {', '.join(each.submission_id for each in records)}")
        raise
    return records


def _follow_all(client: Client, records: list[Record], no_wait: bool, as_json: bool) -> None:
    if len(records) == 1:
        follow_deploy(client, records[0], no_wait, as_json)
        return
    if not no_wait:
        names = ", ".join(each.submission_id for each in records)
        display.notice(f"Following {names}. {CTRL_C_HINT}", "dim")
        records = [watch(client, each.submission_id, left_pending).record for each in records]
    if as_json:
        display.print_json(records)
    else:
        labels = descriptions(records)
        rows = ((each.submission_id, each.status, labels[each.submission_id]) for each in records)
        display.print_table(("id", "status", "name"), rows)
    not_deployed = [each for each in records if each.status is not Status.DEPLOYED]
    if not_deployed and not no_wait:
        first = not_deployed[0]
        raise PaddockError(f"{first.submission_id}: {first.failure or first.status}")
