"""clear leftovers → template → start a private replica → sweep → store → remove the replica"""

import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from pydantic import Field

from blocks.host.machine import hardware
from blocks.replica_client import ReplicaClient
from domain.chat.conversation import ReplicaRequest
from domain.deployment.latency import Level, Profile, next_level
from domain.deployment.resources import LOCAL_GPU_CLASS, Kind, ReplicaSpec, profile_key
from domain.evaluation.probes import load_request
from domain.submission.lifecycle import Status
from flows.support.decorators import SubmissionId, publish, stage, submission_flow
from flows.support.replica_tasks import wait_ready
from services.runs.run import Job, current
from services.serving.replicas import Replicas

ROUNDS = 2  # requests from each client at a level, at the least


@submission_flow(acts_on=[Status.DEPLOYED])
def profile(
    submission_id: SubmissionId,
    remeasure: Annotated[bool, Field(description="Measure even if a profile exists.")] = False,
) -> None:
    """Measure latency and throughput at rising concurrency, on a replica of its own."""
    job = current()
    key = claim_profile(job)
    with job.lock(key, "a profile of the same replica and request shape"):
        if not remeasure and (known := reuse_profile(job)):
            store(known)
            return
        with (
            job.serving(key, Status.DEPLOYED),
            job.heavy_turn(),
            job.own_slot(key, job.submission.single.plan.replica.memory) as slot,
        ):
            spec = render_private_replica(clear_leftovers(key))
            try:
                store(sweep(wait_ready(start_private_replica(spec, slot)), slot))
            finally:
                remove_replica(spec)


def reuse_profile(job: Job) -> Profile | None:
    """Give the submission the sound profile of its replica and request shape, if there is one."""
    resource = job.ledger.claims.resource(claim_profile(job))
    known = Profile(**resource.result) if resource and resource.result else None
    if known is None or known.disturbed:
        return None
    job.log(f"Reusing {known.key}: same replica, hardware and request shape.")
    _note(job, known)
    return known


@stage("clear leftovers")
def clear_leftovers(key: str) -> str:
    """This run has the machine to itself, so any private replica is from a run that died."""
    runtime = current().context.child_runtime
    for name in runtime.names():
        if Kind.of(name) is Kind.PROFILE:
            runtime.stop(name)
    return key


@stage("template")
def render_private_replica(key: str) -> ReplicaSpec:
    job = current()
    shared = job.context.replica_spec(job.submission.single.plan.replica)
    return shared.model_copy(update={"name": key, "private": True})


@stage("start replica")
def start_private_replica(spec: ReplicaSpec, slot: int) -> list[ReplicaSpec]:
    job = current()
    job.context.start_replica(spec, slot, job.report)
    return [spec]


@stage("sweep")
def sweep(replicas: Replicas, slot: int) -> Profile:
    job = current()
    settings, [(key, replica)] = job.settings, replicas.items()
    job.report("warming up")
    asyncio.run(replica.predict(load_request(job.submission.single.params)))
    machine = hardware(slot if (health := replica.health()) and health.on_gpu else None)
    traffic = _live_traffic(job)

    levels: list[Level] = []
    while clients := next_level(levels, settings.latency_target, settings.profile_max_concurrency):
        levels.append(level := _measure(job, replica, clients))
        job.log(
            f"Concurrency {clients}: {level.throughput:.3f} requests/s, "
            f"mean latency {level.latency_mean:.2f} s over {level.samples} requests"
        )
    if disturbed := _live_traffic(job).items() - traffic.items():
        job.log("Live traffic shared the machine, so these figures are too low.", "WARNING")
    levels.sort(key=lambda level: level.batch_size)
    return Profile(key=key, hardware=machine, levels=tuple(levels), disturbed=bool(disturbed))


@stage("store")
def store(result: Profile) -> None:
    job = current()
    job.ledger.claims.mark_ready(result.key, result)
    _note(job, result)
    publish("profile", [level.model_dump() for level in result.levels])


@stage("remove replica", always=True)
def remove_replica(spec: ReplicaSpec) -> None:
    current().context.child_runtime.stop(spec.name)


def _measure(job: Job, replica: ReplicaClient, clients: int) -> Level:
    """A closed loop: each client sends its next request when the last one is answered."""
    params = job.submission.single.params
    rounds = max(ROUNDS, math.ceil(job.settings.profile_min_samples / clients))
    latencies: list[float] = []

    def converse(requests: list[ReplicaRequest]) -> None:
        for request in requests:
            job.report(f"concurrency {clients}: {len(latencies)} of {clients * rounds} requests")
            sent = time.perf_counter()
            asyncio.run(replica.predict(request))
            latencies.append(time.perf_counter() - sent)

    work = [[load_request(params) for _ in range(rounds)] for _ in range(clients)]
    with ThreadPoolExecutor(clients) as pool:
        began = time.perf_counter()
        list(pool.map(converse, work))
        return Level.of(clients, latencies, time.perf_counter() - began)


def _live_traffic(job: Job) -> dict[str, tuple[int, int]]:
    """The counters of each live replica that has had a request. Any work moves them."""
    counts = {}
    for name in job.context.child_runtime.names():
        replica = job.context.replica(name) if Kind.of(name) is Kind.REPLICA else None
        if (health := replica.health() if replica else None) and health.requests:
            counts[name] = (health.requests, health.in_flight)
    return counts


def claim_profile(job: Job) -> str:
    """A work pool's hardware is known without a look at it, so a reuse there takes no GPU."""
    single = job.submission.single
    serving = single.plan.replica
    if job.pool:
        serving = serving.model_copy(update={"gpu_class": job.pool})
        machine = job.settings.gpu_classes[job.pool].name
    else:
        machine = hardware(0)
    key = profile_key(serving.key, machine, single.params, job.settings.engine)
    job.ledger.claims.claim(job.submission, key)
    return key


def _note(job: Job, result: Profile) -> None:
    for submission_id in job.audience():
        job.ledger.submissions.save_profile(submission_id, job.pool or LOCAL_GPU_CLASS, result)
