"""Starts a replica of an artifact, and takes it through the stress check and the profile."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from blocks.replica_client import ReplicaClient
from domain.chat.formatter import Formatter
from domain.chat.params import GenerationParams
from domain.deployment.artifact import MANIFEST, Manifest
from domain.deployment.latency import REFERENCE_LATENCY, next_level
from domain.deployment.resources import LOCAL_GPU_CLASS, Kind, ReplicaSpec
from domain.deployment.source import Source
from domain.errors import PaddockError, ReplicaError
from domain.evaluation.probes import probes
from domain.ids import content_key
from domain.submission.plan import Member, Part, Plan
from flows.deploy import STRESS_REQUESTS
from services.context import Context
from services.evaluation import profiles
from services.runs.run import ActiveRun
from services.serving.replicas import await_ready

from .limits import Deadline
from .results import Case

REQUEST = GenerationParams(max_input_tokens=2048, best_of=8, max_output_tokens=64)
MIN_PROMPT_SHARE = 0.95  # A prompt is truncated by whole messages.
LOG_LINES = 40

Log = Callable[[str], None]


def serve(case: Case, artifact: Path, context: Context, deadline: Deadline, log: Log) -> None:
    member = _member(artifact)
    changes = {
        "name": content_key(Kind.PROFILE, case.name),
        "model_uri": str(artifact),
        "engine": case.engine,
        "private": True,
    }
    spec = context.replica_spec(member.plan.replica).model_copy(update=changes)
    began = time.monotonic()
    with _running(context, spec, deadline, log) as replica:
        case.start_seconds = time.monotonic() - began
        for probe in [probe for probe in probes() if not probe.provoking][:STRESS_REQUESTS]:
            asyncio.run(replica.predict(member.request(probe.conversation)))
        assert case.quantize_seconds
        case.seconds_to_deployed = case.quantize_seconds + time.monotonic() - began
        log(f"deployed in {case.seconds_to_deployed:.0f} s")
        case.input_tokens = _warm_up(replica)
        _sweep(case, replica, context, log)


def _member(artifact: Path) -> Member:
    """What inspection would plan for the artifact. The default ranker would need the Hub."""
    manifest = Manifest.read((artifact / MANIFEST).read_bytes())
    source = Source(repo=str(artifact), revision="", key=manifest.source_key, files=())
    plan = Plan(
        model=Part(source=source, facts=manifest.facts, quantization=manifest.quantization),
        ranker=None,
        gpu_class=LOCAL_GPU_CLASS,
        formatter=Formatter(),
        reward_formatter=Formatter(),
    )
    return Member(submission_id="gpu-check", plan=plan.sized_for(REQUEST), params=REQUEST)


@contextmanager
def _running(
    context: Context, spec: ReplicaSpec, deadline: Deadline, log: Log
) -> Iterator[ReplicaClient]:
    """At the deadline the replica is stopped, which ends the requests that wait for it."""
    runtime = context.child_runtime
    deadline.check()
    context.start_replica(spec, 0, deadline.check)
    timer = threading.Timer(deadline.left, runtime.stop, [spec.name])
    timer.start()
    try:
        yield await_ready(context, spec.name, deadline.check, log)
    except PaddockError:
        deadline.check()
        log("\n".join(["the end of the replica's log:", *runtime.output(spec.name)[-LOG_LINES:]]))
        raise
    finally:
        timer.cancel()
        timer.join()
        runtime.stop(spec.name)


def _warm_up(replica: ReplicaClient) -> int:
    """Return the prompt's length. A request that was cut short would flatter the throughput."""
    reply = asyncio.run(replica.predict(profiles.full_length_request(REQUEST)))
    lengths = [candidate.tokens for candidate in reply.candidates]
    full_prompt = reply.input_tokens >= MIN_PROMPT_SHARE * REQUEST.max_input_tokens
    if not full_prompt or lengths != [REQUEST.max_output_tokens] * REQUEST.best_of:
        raise ReplicaError(
            f"A full-length request had {reply.input_tokens} input tokens, "
            f"and candidates of {lengths} tokens."
        )
    return reply.input_tokens


def _sweep(case: Case, replica: ReplicaClient, context: Context, log: Log) -> None:
    """The profile's levels, except those above the first that is slower than the reference."""
    run = ActiveRun(context, "profile", "gpu-check", logging.getLogger(__name__))
    maximum = context.settings.profile_max_concurrency
    while clients := next_level(case.levels, REFERENCE_LATENCY, maximum):
        level = profiles.measure(run, replica, REQUEST, clients)
        case.levels.append(level)
        log(
            f"concurrency {clients}: {level.throughput:.2f} requests/s, "
            f"mean latency {level.latency_mean:.2f} s"
        )
        if level.latency_mean >= REFERENCE_LATENCY:
            maximum = clients
