"""clear leftovers → template → start a private replica → sweep → store → remove the replica"""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from pydantic import Field

from blocks.replica_client import ReplicaClient
from domain.conversation import ReplicaRequest
from domain.latency import Level, Profile, next_level
from domain.lifecycle import Status
from domain.probes import load_request
from domain.resources import Kind, ReplicaSpec, profile_key
from flows.job import Job, current
from flows.replicas import wait_ready
from flows.serving import Replicas
from flows.stages import SubmissionId, publish, stage, submission_flow

ROUNDS = 2  # requests from each client at a level, at the least


@submission_flow(acts_on=[Status.DEPLOYED])
def profile(
    submission_id: SubmissionId,
    remeasure: Annotated[bool, Field(description="Measure even if a profile exists.")] = False,
) -> None:
    """Measure latency and throughput at rising concurrency, on a replica of its own."""
    from gpu.device import hardware

    job, machine = current(), hardware()
    single = job.submission.single
    key = profile_key(single.plan.serving.key, machine, single.params)
    job.ledger.claims.claim(job.submission, key)
    with job.lock(key, "a profile of the same replica and request shape"):
        if not remeasure and (known := _sound_profile(job, key)):
            job.log(f"Reusing {key}: same replica, hardware and request shape.")
            store(known)
            return
        with job.serving(key, Status.DEPLOYED), job.heavy_turn(), job.own_slot(key) as slot:
            spec = render_private_replica(clear_leftovers(key))
            try:
                store(sweep(wait_ready(start_private_replica(spec, slot)), machine))
            finally:
                remove_replica(spec)


@stage("clear leftovers")
def clear_leftovers(key: str) -> str:
    """This run has the machine to itself, so any private replica is from a run that died."""
    runtime = current().world.runtime
    for name in runtime.names():
        if Kind.of(name) is Kind.PROFILE:
            runtime.stop(name)
    return key


@stage("template")
def render_private_replica(key: str) -> ReplicaSpec:
    job = current()
    shared = job.world.replica_spec(job.submission.single.plan.serving)
    return shared.model_copy(update={"name": key, "private": True})


@stage("start replica")
def start_private_replica(spec: ReplicaSpec, slot: int) -> list[ReplicaSpec]:
    current().world.runtime.start(spec, slot)
    return [spec]


@stage("sweep")
def sweep(replicas: Replicas, hardware: str) -> Profile:
    job = current()
    settings, [(key, replica)] = job.settings, replicas.items()
    job.report("warming up")
    replica.predict(load_request(job.submission.single.params))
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
    return Profile(key=key, hardware=hardware, levels=tuple(levels), disturbed=bool(disturbed))


@stage("store")
def store(result: Profile) -> None:
    job = current()
    job.ledger.claims.mark_ready(result.key, result)
    for submission_id in job.audience():
        job.ledger.submissions.note(submission_id, profile=result)
    publish("profile", [level.model_dump() for level in result.levels])


@stage("remove replica", always=True)
def remove_replica(spec: ReplicaSpec) -> None:
    current().world.runtime.stop(spec.name)


def _measure(job: Job, replica: ReplicaClient, clients: int) -> Level:
    """A closed loop: each client sends its next request when the last one is answered."""
    params = job.submission.single.params
    rounds = max(ROUNDS, math.ceil(job.settings.profile_min_samples / clients))
    latencies: list[float] = []

    def converse(requests: list[ReplicaRequest]) -> None:
        for request in requests:
            job.report(f"concurrency {clients}: {len(latencies)} of {clients * rounds} requests")
            sent = time.perf_counter()
            replica.predict(request)
            latencies.append(time.perf_counter() - sent)

    work = [[load_request(params) for _ in range(rounds)] for _ in range(clients)]
    with ThreadPoolExecutor(clients) as pool:
        began = time.perf_counter()
        list(pool.map(converse, work))
        return Level.of(clients, latencies, time.perf_counter() - began)


def _live_traffic(job: Job) -> dict[str, tuple[int, int]]:
    """The counters of each live replica that has had a request. Any work moves them."""
    counts = {}
    for name in job.world.runtime.names():
        replica = job.world.replica(name) if Kind.of(name) is Kind.REPLICA else None
        if (health := replica.health() if replica else None) and health.requests:
            counts[name] = (health.requests, health.in_flight)
    return counts


def _sound_profile(job: Job, key: str) -> Profile | None:
    resource = job.ledger.claims.resource(key)
    known = Profile(**resource.result) if resource and resource.result else None
    return known if known and not known.disturbed else None
