"""The stages that start replicas, shared by the flows that need them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from domain.deployment.gpu_slots import Occupant
from domain.deployment.resources import ReplicaSpec
from flows.support.decorators import stage
from services.runs.run import current
from services.serving import replicas
from services.serving.replicas import Replicas


@contextmanager
def awake(specs: list[ReplicaSpec]) -> Iterator[Replicas]:
    """The replicas, ready, and kept from sleep during the block."""
    with ExitStack() as uses:
        yield wait_ready(start_shared_replicas(specs, uses))


@stage("start replica")
def start_shared_replicas(specs: list[ReplicaSpec], uses: ExitStack) -> list[ReplicaSpec]:
    job = current()

    def wanted(_: str) -> None:
        job.audience()

    replicas.check_room(job.context, specs)
    with ExitStack() as gathering:
        if len(specs) > 1:  # Two that each held a part would wait for each other for ever.
            gathering.enter_context(job.lock("several slots", "another blend to get its slots"))
        for spec in specs:
            job.ledger.claims.claim(job.submission, spec.name)
            number = uses.enter_context(
                job.slot(replicas.slot_request(spec), [s.name for s in specs])
            )
            started = replicas.start(job.context, spec, number, wanted)
            job.log(f"Started {spec.name}." if started else f"Reusing {spec.name}, which runs.")
    return list(specs)


@stage("wait ready")
def wait_ready(specs: list[ReplicaSpec]) -> Replicas:
    job, ready = current(), {}
    # A cluster's flows do not take turns, so two would evict each other at every batch.
    shield = job.settings.min_awake if job.context.on_cluster and job.flow != "deploy" else 0
    awake_before = job.ledger.slots.awake()
    for spec in specs:
        ready[spec.name] = replicas.await_ready(job.context, spec.name, job.report, job.log)
        if not spec.private:
            job.ledger.slots.mark(
                spec.name, Occupant.AWAKE, shield * (spec.name not in awake_before)
            )
    return ready
