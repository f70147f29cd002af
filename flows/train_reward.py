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

from blocks.host.machine import slot_environment
from blocks.hub_errors import blame_setting
from blocks.settings import Settings
from domain.deployment.artifact import PROCESS_BYTES, Manifest, ModelFacts
from domain.deployment.resources import LOCAL_GPU_CLASS
from domain.deployment.source import Access
from domain.errors import Outage, PaddockError, explain
from domain.evaluation.preferences import Pair, batches, split
from domain.evaluation.reward_training import Report, Scores, Training
from domain.submission.lifecycle import Failure
from domain.submission.plan import Part
from domain.submission.record_rules import BUILT_IN_RANKER
from domain.submission.submission import ADMIN, Outcome
from flows.support import recovery
from services.context import Context
from services.evaluation import reward_models
from services.runs import dispatch
from services.runs.run import slot_of_run, throttled
from services.serving import replicas
from services.submissions.planning import examine
from services.submissions.sources import prepare_layout

if TYPE_CHECKING:
    from gpu.scoring.reward_training import Trainer

NAME = "train-reward"
MEMORY_PER_BYTE = 8  # 16-bit weights become 32, with gradients and Adam's two moments
_CHECKPOINT = ModelFacts(architecture="checkpoint", num_parameters=0, context_length=None)


def _ended_unrecorded(flow: Flow[..., Any], flow_run: FlowRun, state: State) -> None:
    context = Context.configured(Settings.load())
    context.ledger.locks.revoke(str(flow_run.id))
    if state.name != recovery.BURIED:  # Then `reconcile` has started it again.
        _fail(context, flow_run.parameters.get("version", 0), recovery.cause_of(state))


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
    context = Context.load()
    try:
        version = version or _record(context, preferences)
        with recovery.heartbeat(context), context.ledger.locks.hold(NAME, "another training"):
            training = context.ledger.rankers.get(version)
            if training.outcome is Outcome.COMPLETED:
                return Completed(name="Skipped", message=f"{training.name} is trained already.")
            with blame_setting("reward_base_repo"):
                base = context.hub.download_model(training.base, _progress(context, version))
            with _turn(context, version, base):
                context.ledger.rankers.update(version, outcome=Outcome.RUNNING, failure=None)
                folder = fit(context, training, base)
                part, report = store(context, training, folder), test(context, version, folder)
                return Completed(message=decide(context, version, part, report))
    except Exception as error:
        cause = explain(error)
        return recovery.state_of(cause, str(_fail(context, version, cause)))


@task(task_run_name="fit", cache_policy=NO_CACHE)
def fit(context: Context, training: Training, base: Path) -> Path:
    from gpu.scoring.reward_training import Trainer

    settings, report = context.settings, _progress(context, training.version)
    pairs, _ = split(context.ledger.rankers.pairs(training.version))
    trainer = Trainer(base, batches(pairs, settings.reward_epochs), settings.reward_learning_rate)
    if training.checkpoint:
        with context.store.local(context.store.uri(training.checkpoint), report) as folder:
            trainer.load_state(folder)
    workshop, saved = _workshop(context, training.version), time.monotonic()
    (workshop / "model").mkdir(parents=True, exist_ok=True)
    while trainer.step < trainer.steps:
        loss = trainer.advance()
        report(f"step {trainer.step:,} of {trainer.steps:,}, loss {loss:.3f}")
        if time.monotonic() - saved > settings.reward_checkpoint_interval:
            _checkpoint(context, training.version, trainer)
            saved = time.monotonic()
    trainer.save_model(workshop / "model")
    return workshop / "model"


@task(task_run_name="test", cache_policy=NO_CACHE)
def test(context: Context, version: int, folder: Path) -> Report:
    """The saved model, as a replica would load it."""
    from gpu.scoring.reward import RewardModel
    from gpu.scoring.reward_training import rewards

    pairs, report = context.ledger.rankers.pairs(version), _progress(context, version)
    (rest, held), default = split(pairs), reward_models.default_ranker(context)
    new, old = rewards(RewardModel(folder), held, report), _scores(context, default, held, report)
    return Report.of(len(rest), held, new, old, default or BUILT_IN_RANKER)


@task(task_run_name="store", cache_policy=NO_CACHE)
def store(context: Context, training: Training, folder: Path) -> Part:
    access = Access(admin=True)
    source = context.hub.resolve(str(folder), None, access)
    facts = examine(source, prepare_layout(context.hub, source, None, access), "ranker")
    part = Part(
        source=source.model_copy(update={"repo": training.name}), facts=facts, quantization="ranker"
    )
    _put(context, part.artifact, [folder / name for name in source.files], facts)
    return part


@task(task_run_name="decide", cache_policy=NO_CACHE)
def decide(context: Context, version: int, part: Part, report: Report) -> str:
    checkpoint = context.ledger.rankers.get(version).checkpoint
    done = {"outcome": Outcome.COMPLETED, "detail": "", "checkpoint": None}
    context.ledger.rankers.update(
        version, part=part, report=report, promoted=not report.rejection_reason, **done
    )
    context.ledger.rankers.drop_pairs(version)
    if checkpoint:
        context.store.remove(checkpoint)
    shutil.rmtree(_workshop(context, version))
    rows = [
        {"ranker": name, **dict(getattr(report, name))} for name in ("trained", "default", "longer")
    ]
    dispatch.publish(rows, f"reward-v{version}", "Accuracy on held-out votes")
    return (
        f"Not promoted: {report.rejection_reason}."
        if report.rejection_reason
        else f"Promoted {part.source.repo}."
    )


def _scores(
    context: Context, repo: str | None, held: list[Pair], report: Callable[[str], None]
) -> Scores:
    from gpu.scoring.reward import RewardModel
    from gpu.scoring.reward_training import likelihoods, rewards

    if repo is None:
        with blame_setting("reward_baseline_repo"):
            baseline = context.hub.download_model(context.settings.reward_baseline_repo, report)
        return likelihoods(baseline, held, report)
    if part := reward_models.trained_part(context, repo):
        with context.store.local(context.store.uri(part.artifact), report) as folder:
            return rewards(RewardModel(folder), held, report)
    with blame_setting("default_reward_repo"):
        default = context.hub.download_model(repo, report)
    return rewards(RewardModel(default), held, report)


def _checkpoint(context: Context, version: int, trainer: "Trainer") -> None:
    """In the store, since a pod's own disk goes with it."""
    key, last = (
        f"checkpoint-reward-v{version}-{trainer.step}",
        context.ledger.rankers.get(version).checkpoint,
    )
    file = trainer.save_state(_workshop(context, version))
    _put(context, key, [file], _CHECKPOINT)
    file.unlink()  # The store may hold a link to it, which the next one must not write through.
    context.ledger.rankers.update(version, checkpoint=key)
    if last:
        context.store.remove(last)


def _put(context: Context, key: str, files: list[Path], facts: ModelFacts) -> None:
    for file in files:
        context.store.put(key, file)
    sizes = {file.name: file.stat().st_size for file in files}
    context.store.commit(
        key, Manifest(quantization="ranker", source_key=key, facts=facts, files=sizes)
    )


@contextmanager
def _turn(context: Context, version: int, base: Path) -> Iterator[None]:
    report = _progress(context, version)

    def waiting(ahead: str) -> None:
        report(f"waiting for {ahead}")

    pool = dispatch.read(flow_run.id).work_pool_name or LOCAL_GPU_CLASS
    weights = sum(file.stat().st_size for file in base.glob("*.safetensors"))
    want = slot_of_run(flow_run.id, NAME, pool, 2 * PROCESS_BYTES + MEMORY_PER_BYTE * weights)
    with replicas.heavy_turn(context, NAME, waiting), replicas.slot(context, want, waiting) as slot:
        os.environ.update(slot_environment(slot))  # torch has not been loaded yet.
        shutil.rmtree(_workshop(context, version), ignore_errors=True)
        yield


def _progress(context: Context, version: int) -> Callable[[str], None]:
    return throttled(lambda detail: context.ledger.rankers.update(version, detail=detail))


def _workshop(context: Context, version: int) -> Path:
    return context.build_folder(f"reward-v{version}")


def _record(context: Context, file: str) -> int:
    version = reward_models.record(
        context, Path(file).read_bytes() if file else b"", file, ADMIN.uid
    ).version
    with get_client(sync_client=True) as client:  # for the hooks, if this process is killed
        client.update_flow_run(
            flow_run.id, name=f"{NAME} v{version}", parameters={"version": version}
        )
    return version


def _fail(context: Context, version: int, error: PaddockError) -> Failure:
    failure = Failure.of(error, NAME)
    if isinstance(error, Outage):  # It stays open, and `reconcile` starts it again.
        return failure
    if any(each.version == version and each.outcome.open for each in context.ledger.rankers.all()):
        context.ledger.rankers.update(version, outcome=Outcome.FAILED, failure=failure, detail="")
    return failure
