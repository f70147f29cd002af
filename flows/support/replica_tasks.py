"""The stages that start replicas, shared by the flows that need them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from blocks.replica_client import ReplicaClient
from domain.deployment.resources import ReplicaSpec
from flows.support.stages import stage
from services.runs.run import current
from services.serving.endpoints import endpoint_lock
from services.serving.replicas import Replicas, await_for_run, await_replicas, start_for_run


@contextmanager
def running_replicas(
    specs: list[ReplicaSpec], wait_for: Sequence[object] = ()
) -> Iterator[Replicas]:
    """Yield the replicas once they are ready. They keep their slots during the block."""
    if current().submission.is_endpoint:  # There is nothing to start.
        with endpoint_lock(current()):
            yield await_for_run(current(), specs)
        return
    with ExitStack() as held_slots:
        yield wait_ready(start_replicas(specs, held_slots, wait_for=wait_for))


@stage("start replica")
def start_replicas(specs: list[ReplicaSpec], held_slots: ExitStack) -> list[ReplicaSpec]:
    start_for_run(current(), specs, held_slots)
    return [spec.model_copy() for spec in specs]  # Prefect links tasks by object identity.


@stage("wait ready")
def wait_ready(specs: list[ReplicaSpec]) -> dict[str, ReplicaClient]:
    return await_replicas(current(), specs)
