"""split by conversation → fit → test against the default → store → promote, if it is better"""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from prefect import Flow, flow, get_client, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import FlowRun, State
from prefect.runtime import flow_run
from prefect.states import Completed
from pydantic import Field

from blocks.hub_errors import from_setting
from blocks.machine import slot_environment
from blocks.settings import Settings
from domain.artifact import PROCESS_BYTES, Manifest, ModelFacts
from domain.errors import Outage, PaddockError, explain
from domain.lifecycle import Failure
from domain.plan import Part
from domain.preferences import Pair, batches, split
from domain.ranker import Report, Scores, Training
from domain.record_rules import BUILT_IN_RANKER
from domain.resources import LOCAL_GPU_CLASS
from domain.source import Access
from domain.submission import ADMIN, Outcome
from flows import dispatch, rankers, recovery, serving
from flows.inspection import examine
from flows.job import slot_of_run, throttled
from flows.sources import lay_out
from flows.world import World

if TYPE_CHECKING:
    from gpu.reward_training import Trainer

NAME = "train-reward"
MEMORY_PER_BYTE = 8  # 16-bit weights become 32, with gradients and Adam's two moments
_CHECKPOINT = ModelFacts(architecture="checkpoint", num_parameters=0, context_length=None)


def _ended_unrecorded(flow: Flow[..., Any], flow_run: FlowRun, state: State) -> None:
    world = World.configured(Settings.load())
    world.ledger.locks.revoke(str(flow_run.id))
    if state.name != recovery.BURIED:  # Then `reconcile` has started it again.
        _fail(world, flow_run.parameters.get("version", 0), recovery.cause_of(state))


@flow(
    name=NAME,
    on_failure=[_ended_unrecorded],
    on_crashed=[_ended_unrecorded],
    on_cancellation=[_ended_unrecorded],
)
def train_reward(
    preferences: Annotated[
        str, Field(description="A file on the platform's machine. By default, the arena's votes.")
    ] = "",
    version: Annotated[int, Field(description="Or go on with this earlier training.")] = 0,
) -> State:
    """Fit a reward model to people's votes. It becomes the default only if it is clearly better."""
    world = World.load()
    try:
        version = version or _record(world, preferences)
        with recovery.heartbeat(world), world.ledger.locks.hold(NAME, "another training"):
            training = world.ledger.rankers.get(version)
            if training.outcome is Outcome.COMPLETED:
                return Completed(name="Skipped", message=f"{training.name} is trained already.")
            with from_setting("reward_base_repo"):
                base = world.hub.whole(training.base, _progress(world, version))
            with _turn(world, version, base):
                world.ledger.rankers.update(version, outcome=Outcome.RUNNING, failure=None)
                folder = fit(world, training, base)
                part, report = store(world, training, folder), test(world, version, folder)
                return Completed(message=decide(world, version, part, report))
    except Exception as error:
        cause = explain(error)
        return recovery.state_of(cause, str(_fail(world, version, cause)))


@task(task_run_name="fit", cache_policy=NO_CACHE)
def fit(world: World, training: Training, base: Path) -> Path:
    from gpu.reward_training import Trainer

    settings, report = world.settings, _progress(world, training.version)
    pairs, _ = split(world.ledger.rankers.pairs(training.version))
    trainer = Trainer(base, batches(pairs, settings.reward_epochs), settings.reward_learning_rate)
    if training.checkpoint:
        with world.store.local(world.store.uri(training.checkpoint), report) as folder:
            trainer.load_state(folder)
    workshop, saved = _workshop(world, training.version), time.monotonic()
    (workshop / "model").mkdir(parents=True, exist_ok=True)
    while trainer.step < trainer.steps:
        loss = trainer.advance()
        report(f"step {trainer.step:,} of {trainer.steps:,}, loss {loss:.3f}")
        if time.monotonic() - saved > settings.reward_checkpoint_interval:
            _checkpoint(world, training.version, trainer)
            saved = time.monotonic()
    trainer.save_model(workshop / "model")
    return workshop / "model"


@task(task_run_name="test", cache_policy=NO_CACHE)
def test(world: World, version: int, folder: Path) -> Report:
    """The saved model, as a replica would load it."""
    from gpu.reward import RewardModel
    from gpu.reward_training import rewards

    pairs, report = world.ledger.rankers.pairs(version), _progress(world, version)
    (rest, held), default = split(pairs), rankers.default_ranker(world)
    new, old = rewards(RewardModel(folder), held, report), _scores(world, default, held, report)
    return Report.of(len(rest), held, new, old, default or BUILT_IN_RANKER)


@task(task_run_name="store", cache_policy=NO_CACHE)
def store(world: World, training: Training, folder: Path) -> Part:
    access = Access(admin=True)
    source = world.hub.resolve(str(folder), None, access)
    facts = examine(source, lay_out(world.hub, source, None, access), "ranker")
    part = Part(
        source=source.model_copy(update={"repo": training.name}), facts=facts, profile="ranker"
    )
    _put(world, part.artifact, [folder / name for name in source.files], facts)
    return part


@task(task_run_name="decide", cache_policy=NO_CACHE)
def decide(world: World, version: int, part: Part, report: Report) -> str:
    checkpoint = world.ledger.rankers.get(version).checkpoint
    done = {"outcome": Outcome.COMPLETED, "detail": "", "checkpoint": None}
    world.ledger.rankers.update(
        version, part=part, report=report, promoted=not report.objection, **done
    )
    world.ledger.rankers.drop_pairs(version)
    if checkpoint:
        world.store.remove(checkpoint)
    shutil.rmtree(_workshop(world, version))
    rows = [
        {"ranker": name, **dict(getattr(report, name))} for name in ("trained", "default", "longer")
    ]
    dispatch.publish(rows, f"reward-v{version}", "Accuracy on held-out votes")
    return (
        f"Not promoted: {report.objection}."
        if report.objection
        else f"Promoted {part.source.repo}."
    )


def _scores(
    world: World, repo: str | None, held: list[Pair], report: Callable[[str], None]
) -> Scores:
    from gpu.reward import RewardModel
    from gpu.reward_training import likelihoods, rewards

    if repo is None:
        with from_setting("reward_baseline_repo"):
            baseline = world.hub.whole(world.settings.reward_baseline_repo, report)
        return likelihoods(baseline, held, report)
    if part := rankers.trained_part(world, repo):
        with world.store.local(world.store.uri(part.artifact), report) as folder:
            return rewards(RewardModel(folder), held, report)
    with from_setting("default_reward_repo"):
        default = world.hub.whole(repo, report)
    return rewards(RewardModel(default), held, report)


def _checkpoint(world: World, version: int, trainer: "Trainer") -> None:
    """In the store, since a pod's own disk goes with it."""
    key, last = (
        f"checkpoint-reward-v{version}-{trainer.step}",
        world.ledger.rankers.get(version).checkpoint,
    )
    file = trainer.save_state(_workshop(world, version))
    _put(world, key, [file], _CHECKPOINT)
    file.unlink()  # The store may hold a link to it, which the next one must not write through.
    world.ledger.rankers.update(version, checkpoint=key)
    if last:
        world.store.remove(last)


def _put(world: World, key: str, files: list[Path], facts: ModelFacts) -> None:
    for file in files:
        world.store.put(key, file)
    sizes = {file.name: file.stat().st_size for file in files}
    world.store.commit(key, Manifest(profile="ranker", source_key=key, facts=facts, files=sizes))


@contextmanager
def _turn(world: World, version: int, base: Path) -> Iterator[None]:
    report = _progress(world, version)

    def waiting(ahead: str) -> None:
        report(f"waiting for {ahead}")

    pool = dispatch.read(flow_run.id).work_pool_name or LOCAL_GPU_CLASS
    weights = sum(file.stat().st_size for file in base.glob("*.safetensors"))
    want = slot_of_run(flow_run.id, NAME, pool, 2 * PROCESS_BYTES + MEMORY_PER_BYTE * weights)
    with serving.heavy_turn(world, NAME, waiting), serving.slot(world, want, waiting) as slot:
        os.environ.update(slot_environment(slot))  # torch has not been loaded yet.
        shutil.rmtree(_workshop(world, version), ignore_errors=True)
        yield


def _progress(world: World, version: int) -> Callable[[str], None]:
    return throttled(lambda detail: world.ledger.rankers.update(version, detail=detail))


def _workshop(world: World, version: int) -> Path:
    return world.workshop(f"reward-v{version}")


def _record(world: World, file: str) -> int:
    version = rankers.record(
        world, Path(file).read_bytes() if file else b"", file, ADMIN.uid
    ).version
    with get_client(sync_client=True) as client:  # for the hooks, if this process is killed
        client.update_flow_run(
            flow_run.id, name=f"{NAME} v{version}", parameters={"version": version}
        )
    return version


def _fail(world: World, version: int, error: PaddockError) -> Failure:
    failure = Failure.of(error, NAME)
    if isinstance(error, Outage):  # It stays open, and `reconcile` starts it again.
        return failure
    if any(each.version == version and each.outcome.open for each in world.ledger.rankers.all()):
        world.ledger.rankers.update(version, outcome=Outcome.FAILED, failure=failure, detail="")
    return failure
