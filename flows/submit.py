"""validate → record → emit `paddock.submission.created`"""

from typing import Annotated, Any, Literal, cast

from prefect import flow, get_client, task
from prefect.blocks.system import Secret
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State
from prefect.runtime import flow_run
from prefect.states import Completed, Failed
from pydantic import Field

from domain.chat.formatter import Formatter, Preset
from domain.chat.params import GenerationParams
from domain.errors import InvalidInput, PaddockError
from domain.submission.spec import Spec
from domain.submission.submission import ADMIN, AnySpec, Submission
from flows.support import log_filter
from services.context import Context
from services.runs import dispatch
from services.submissions import actions

log_filter.drop_expected_tracebacks()


@flow(flow_run_name="submit {model_repo}")
def submit(
    model_repo: Annotated[str, Field(description="owner/name, a Hub URL, or a folder.")],
    model_name: Annotated[str, Field(description="The name to show.")] = "",
    revision: Annotated[str, Field(description="A branch, tag or commit.")] = "",
    base_repo: Annotated[str, Field(description="In place of an adapter's own base.")] = "",
    quantization: Literal["auto", "s0", "q4", "none"] = "auto",
    gpu: Annotated[str, Field(title="GPU class")] = "",
    generation_params: GenerationParams = GenerationParams(),
    formatter_preset: Preset = "default",
    formatter: Annotated[Formatter | None, Field(description="In place of the preset.")] = None,
    reward_repo: Annotated[str, Field(description="A sequence classifier, to rank with.")] = "",
    reward_formatter: Formatter | None = None,
    token_block: Annotated[
        str, Field(description="For a private repo: the name of a Secret block with a Hub token.")
    ] = "",
) -> State:
    """Submit a model, as the admin."""
    fields = {
        "model_repo": model_repo,
        "model_name": model_name,
        "revision": revision,
        "base_repo": base_repo,
        "quantization": quantization,
        "gpu": gpu,
        "generation_params": generation_params,
        "formatter": formatter or formatter_preset,
        "reward_repo": reward_repo,
        "reward_formatter": reward_formatter,
    }
    try:
        submission = emit(record(validate(fields, token_block)))
    except PaddockError as error:
        return Failed(message=str(error))
    return Completed(message=f"Submitted as {submission.id}.")


@task(task_run_name="validate", cache_policy=NO_CACHE)
def validate(fields: dict[str, Any], token_block: str) -> AnySpec:
    try:
        token = cast(Secret[str], Secret.load(token_block)).get() if token_block else None
    except ValueError:
        raise InvalidInput(
            "token_block: there is no Secret block of that name.",
            "Give the block's name, never the token itself.",
        ) from None
    spec = Spec.parse(fields | {"hf_auth_token": token})
    return actions.validate(Context.load(), spec, ADMIN)


@task(task_run_name="record", cache_policy=NO_CACHE)
def record(spec: AnySpec) -> Submission:
    submission = actions.record(Context.load(), spec, ADMIN)
    with get_client(sync_client=True) as client:
        client.update_flow_run(flow_run.id, name=f"submit {submission.id}", tags=[submission.id])
    return submission


@task(task_run_name="emit", cache_policy=NO_CACHE)
def emit(submission: Submission) -> Submission:
    dispatch.announce(submission)
    return submission
