"""Makes Prefect, the ledger and the bucket match the settings."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from prefect import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.deployments.runner import RunnerDeployment

from blocks.kubernetes.jobs import job_template
from domain.submission.submission import ADMIN
from services.context import BLOCK_NAME, Context
from services.runs import dispatch
from services.runs.deployments import deployments


class Step(NamedTuple):
    """An idempotent step of the installation."""

    description: str
    apply: Callable[[], object]


def steps(context: Context) -> Iterator[Step]:
    settings = context.settings
    yield Step("the ledger's tables", context.ledger.migrate)
    if key := settings.admin_key:
        register = partial(context.ledger.api_keys.register, key.get_secret_value().strip(), ADMIN)
        yield Step("the admin key", register)
    yield Step(
        f"the bucket {settings.s3_bucket}", partial(context.store.mark_owner, context.installation)
    )
    slugs = ", ".join(f"{block.get_block_type_slug()}/{BLOCK_NAME}" for block in context.blocks)
    yield Step(f"the blocks {slugs}", context.save)
    for pool in settings.pools:
        gpu = settings.gpu_classes.get(pool)
        on = f": {gpu.slots} slot(s) on nodes with {gpu.selector}" if gpu else ""
        yield Step(f"the work pool {pool}{on}", partial(_save_pool, context, pool))
    for deployment in deployments(settings):
        yield Step(_describe(deployment), deployment.apply)
    yield Step(
        "a first run of reconcile", partial(dispatch.start_scheduled, "reconcile", "at start-up")
    )


def _save_pool(context: Context, pool: str) -> None:
    settings = context.settings
    gpu = settings.gpu_classes.get(pool)
    image = settings.image if gpu else settings.cpu_image or settings.image
    template = job_template(str(settings.namespace), str(image), gpu, settings.job_ttl)
    with get_client(sync_client=True) as client:
        wanted = WorkPoolCreate(name=pool, type="kubernetes", base_job_template=template)
        client.create_work_pool(wanted, overwrite=True)


def _describe(deployment: RunnerDeployment) -> str:
    facts = [f"pool {deployment.work_pool_name}"]
    if deployment.concurrency_limit:
        facts.append(f"limit {deployment.concurrency_limit}")
    if deployment.triggers:
        facts.append("triggered")
    if deployment.schedules:
        facts.append("scheduled")
    return f"the deployment {deployment.full_name}: {', '.join(facts)}"
