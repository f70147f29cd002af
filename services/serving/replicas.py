"""Starts replicas in their slots, and waits until they are ready."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from typing import Protocol

from blocks.downloads import Report
from blocks.replica_client import ReplicaClient
from domain.chat.conversation import ReplicaRequest, Reply
from domain.chat.streaming import OnText
from domain.deployment.gpu_slots import Occupant, SlotRequest
from domain.deployment.resources import Problem, ReplicaPlan, ReplicaSpec
from domain.errors import Conflict, ReplicaError
from services.context import Context
from services.runs import sleep
from services.runs.run import ActiveRun
from services.serving.crashes import seconds_until_restart
from services.serving.endpoints import FlowEndpoint

POLL_SECONDS = 0.5


class Predictor(Protocol):
    async def predict(self, request: ReplicaRequest) -> Reply: ...

    async def stream(self, request: ReplicaRequest, on_text: OnText) -> Reply: ...


Replicas = Mapping[str, Predictor]  # by name; an endpoint by its submission's id


def check_capacity(context: Context, replicas: Iterable[ReplicaPlan | ReplicaSpec]) -> None:
    """Raise unless all the replicas can be awake at the same time."""
    memory_by_class = defaultdict(list)
    for replica in replicas:
        memory_by_class[replica.gpu_class].append(replica.memory)
    for gpu_class, needs in memory_by_class.items():
        capacity = context.capacities.get(gpu_class)
        if capacity is None:
            raise Conflict(f"The GPU class {gpu_class!r} no longer exists.", "Resubmit the model.")
        if len(needs) > capacity.slots:
            raise Conflict(
                f"The blend needs {len(needs)} replicas at once, and there are slots for only "
                f"{capacity.slots}.",
                "Blend fewer models, or raise the setting slots.",
            )
        if not capacity.holds(needs):
            raise Conflict(
                f"The blend's replicas need {sum(needs) / 1e9:.3g} GB of memory at once, and "
                f"there are {capacity.memory / 1e9:.3g} GB for models.",
                "Blend fewer models, or raise the setting memory_gb.",
            )


def fit_together(context: Context, replicas: Iterable[ReplicaPlan]) -> bool:
    try:
        check_capacity(context, {replica.key: replica for replica in replicas}.values())
    except Conflict:
        return False
    return True


def slot_request(spec: ReplicaSpec) -> SlotRequest:
    return SlotRequest(
        name=spec.name, gpu_class=spec.gpu_class, purpose="a replica", memory=spec.memory
    )


def start(context: Context, spec: ReplicaSpec, slot: int, report: Report) -> bool:
    """Start the replica in a slot that the caller holds. Returns False if it was running."""
    with context.ledger.locks.hold(spec.name, "the replica to be started or removed", report):
        while seconds_until_restart(context, spec.name):
            report("the restart delay after a crash")
            time.sleep(1)
        report("starting the replica")
        started = sleep.resume(context, spec, slot) or context.start_replica(spec, slot, report)
        if started:
            context.ledger.slots.mark(spec.name, Occupant.LOADING)
    return started


def start_for_run(
    run: ActiveRun,
    specs: Collection[ReplicaSpec],
    held_slots: ExitStack,
    keep_awake: Collection[str] = (),
) -> None:
    """Start the submission's replicas. They keep their slots until `held_slots` closes."""
    check_capacity(run.context, specs)
    names = [*keep_awake, *(spec.name for spec in specs)]
    with ExitStack() as acquiring:
        if len(specs) > 1:  # Two blends that each held some of their slots would deadlock.
            acquiring.enter_context(run.lock("several slots", "another blend to get its slots"))
        for spec in specs:
            run.ledger.claims.claim(run.submission, spec.name)
            slot = held_slots.enter_context(run.slot(slot_request(spec), keep_awake=names))
            if start(run.context, spec, slot, run.check_cancelled):
                run.log(f"Started {spec.name}.")
            else:
                run.log(f"Reusing {spec.name}, which is already running.")


def await_for_run(run: ActiveRun, specs: Iterable[ReplicaSpec]) -> Replicas:
    """What answers for the run's submission: its replicas once they are ready, or its endpoint."""
    if run.submission.is_endpoint:
        return {run.submission.id: FlowEndpoint(run)}
    return await_replicas(run, specs)


def await_replicas(run: ActiveRun, specs: Iterable[ReplicaSpec]) -> dict[str, ReplicaClient]:
    """Wait until the replicas are ready, and mark the shared ones as awake."""
    # A cluster has no machine lock, so two runs would evict each other's replicas at every batch.
    protect = run.context.on_cluster and run.flow != "deploy"
    already_awake = run.ledger.slots.awake()
    ready = {}
    for spec in specs:
        ready[spec.name] = await_ready(run.context, spec.name, run.report, run.log)
        if not spec.private:
            seconds = run.settings.min_awake if protect and spec.name not in already_awake else 0
            run.ledger.slots.mark(spec.name, Occupant.AWAKE, protected_seconds=seconds)
    return ready


def await_ready(context: Context, name: str, report: Report, log: Report) -> ReplicaClient:
    """Wait until the replica answers. Its output and its start-up problems go to `log`."""
    if (replica := context.replica(name)) and replica.health():
        return replica
    runtime = context.runtime_of(name)
    timeout = context.settings.replica_start_timeout
    deadline = time.monotonic() + timeout
    lines_logged = 0
    problems_logged = set()
    while True:
        problem = runtime.problem(name)
        replica = context.replica(name)
        ready = replica and replica.health()  # KServe may report Ready before it answers.
        for line in runtime.output(name)[lines_logged:]:
            lines_logged += 1
            if not line.startswith((" ", "Traceback")):
                log(f"replica: {line}")
        if replica and ready:
            return replica
        if problem and problem.permanent:
            context.store.manifest(name)  # Raises if the store is down, the likely cause.
            raise problem.as_error(ReplicaError)
        if time.monotonic() > deadline:
            raise _timed_out(timeout, problem)
        if problem and problem not in problems_logged:
            problems_logged.add(problem)
            log(f"replica: {problem.cause}")
        report(problem.cause if problem else "loading the model")
        time.sleep(POLL_SECONDS)


def _timed_out(timeout: float, problem: Problem | None) -> ReplicaError:
    cause = f"The replica was not ready after {timeout:g} s."
    if problem:
        return ReplicaError(f"{cause} {problem.cause}", problem.remedy)
    return ReplicaError(cause, "For a large model, raise the setting replica_start_timeout.")
