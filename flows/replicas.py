"""The stages that start a replica, shared by the flows that need one."""

import time

from blocks.replica_client import ReplicaClient
from domain.errors import ReplicaError
from domain.resources import ReplicaSpec
from flows.job import Job, current
from flows.stages import stage


@stage("start replica")
def start_shared_replica(spec: ReplicaSpec) -> ReplicaSpec:
    job = current()
    job.ledger.claims.claim(job.submission, spec.name)
    with job.lock(spec.name, "the replica to be started or removed"):
        job.audience()
        started = job.world.runtime.start(spec)
    job.log(f"Started {spec.name}." if started else f"Reusing {spec.name}, which already runs.")
    return spec.model_copy()


@stage("wait ready")
def wait_ready(spec: ReplicaSpec) -> ReplicaSpec:
    """Wait until the replica answers, passing on what it says while it starts."""
    job = current()
    runtime, timeout = job.world.runtime, job.settings.replica_start_timeout
    if (replica := job.world.replica(spec.name)) and replica.health():
        return spec.model_copy()

    deadline = time.monotonic() + timeout
    said: list[str] = []
    while True:
        replica = job.world.replica(spec.name)
        ready = replica and replica.health()
        for line in runtime.output(spec.name)[len(said) :]:
            said.append(line)
            if not line.startswith((" ", "Traceback")):
                job.log(f"replica: {line}")
        if ready:
            return spec.model_copy()
        if replica is None:
            last_words = f"Its last words: {said[-1]}" if said else "It said nothing."
            raise ReplicaError(
                f"The replica ended while it was starting. {last_words}",
                "If they name no cause, it most likely ran out of memory: try a smaller model.",
            )
        if time.monotonic() > deadline:
            raise ReplicaError(
                f"The replica was not ready after {timeout:g} s.",
                "For a large model or a slow disk, raise the setting replica_start_timeout.",
            )
        job.report("loading the model")
        time.sleep(0.25)


def client(job: Job, spec: ReplicaSpec) -> ReplicaClient:
    if replica := job.world.replica(spec.name):
        return replica
    raise ReplicaError("The replica has ended.", "It most likely ran out of memory.")
