"""Trains a reward model on people's votes, and makes it the default ranker if it is better."""

import os
import shutil
import time
from pathlib import Path
from typing import Annotated

from prefect import get_run_logger
from pydantic import Field

from blocks.host.machine import slot_environment
from blocks.hub_errors import blame_setting
from domain.chat.replies import LOG_PROBABILITY_RANKER
from domain.deployment.artifact import PROCESS_BYTES
from domain.evaluation.default_ranker import ENCODER, is_default_ranker
from domain.evaluation.preferences import Pair, batches, split
from domain.evaluation.reward_training import Report, Scores, Training
from domain.submission.plan import Part
from domain.submission.submission import ADMIN, Outcome
from flows.support.decorators import paddock_flow
from flows.support.stages import stage
from services.context import Context
from services.evaluation import reward_files, reward_models
from services.runs import dispatch
from services.runs.run import ActiveRun, current
from services.runs.subjects import TrainingSubject
from services.submissions import rankers

MEMORY_PER_BYTE = 8  # 16-bit weights become 32-bit, with gradients and Adam's two moments


def _create_from_form(context: Context, preferences: str, kept: bool = False, **_: int) -> int:
    content = Path(preferences).read_bytes() if preferences else b""
    training, warnings = reward_models.record(context, content, preferences, ADMIN.uid, kept)
    for warning in warnings:
        get_run_logger().warning(warning)
    return training.version


@paddock_flow(
    TrainingSubject, acts_on=set(Outcome) - {Outcome.COMPLETED}, from_form=_create_from_form
)
def train_reward(
    preferences: Annotated[
        str, Field(description="A file on the platform's machine. By default, the arena's votes.")
    ] = "",
    version: Annotated[int, Field(description="To resume a training: its version.")] = 0,
    kept: Annotated[bool, Field(description="Add the kept replies of the model arena.")] = False,
) -> str:
    """Fit a reward model to people's votes. It becomes the default only if it is clearly better."""
    run = current()
    training = run.ledger.rankers.get(version)
    base = download_base(training)
    weight_bytes = sum(file.stat().st_size for file in base.glob("*.safetensors"))
    memory = 2 * PROCESS_BYTES + MEMORY_PER_BYTE * weight_bytes
    with run.machine_lock(), run.own_slot(training.name, memory) as slot:
        os.environ.update(slot_environment(slot))  # torch has not been imported yet.
        folder = fit(version, base)
        # One after the other: both load the model, and the slot's memory is for one copy.
        ranker = store(training, folder)
        report = evaluate(version, folder)
        return decide(version, ranker, report)


@stage("download base model")
def download_base(training: Training) -> Path:
    run = current()
    with blame_setting("reward_base_repo"):
        return run.context.hub.download_model(training.base, run.report)


@stage("fit")
def fit(version: int, base: Path) -> Path:
    """Train from the last checkpoint, if there is one. Returns the trained model's folder."""
    from gpu.scoring.reward_training import Trainer

    run = current()
    settings = run.settings
    pairs, _ = split(run.ledger.rankers.pairs(version))
    trainer = Trainer(base, batches(pairs, settings.reward_epochs), settings.reward_learning_rate)
    if checkpoint := run.ledger.rankers.get(version).checkpoint:
        with run.context.store.local(run.context.store.uri(checkpoint), run.report) as saved:
            trainer.load_state(saved)
        run.log(f"Resuming at step {trainer.step:,}.")
    folder = reward_files.work_folder(run.context, version) / "model"
    shutil.rmtree(folder.parent, ignore_errors=True)
    folder.mkdir(parents=True)
    last_saved = time.monotonic()
    while trainer.step < trainer.steps:
        loss = trainer.advance()
        run.report(f"step {trainer.step:,} of {trainer.steps:,}, loss {loss:.3f}")
        if time.monotonic() - last_saved > settings.reward_checkpoint_interval:
            reward_files.save_checkpoint(run.context, version, trainer)
            last_saved = time.monotonic()
    trainer.save_model(folder)
    return folder


@stage("store")
def store(training: Training, folder: Path) -> Part:
    return reward_files.save_ranker(current().context, training, folder)


@stage("test")
def evaluate(version: int, folder: Path) -> Report:
    """Compare the saved model, loaded as a replica would, with the default on held-out votes."""
    from gpu.scoring.reward import RewardModel
    from gpu.scoring.reward_training import rewards

    run = current()
    trained_on, held_out = split(run.ledger.rankers.pairs(version))
    default = rankers.default_ranker(run.context)
    new = rewards(RewardModel(folder), held_out, run.report)
    old = _default_scores(run, default, held_out)
    return Report.of(len(trained_on), held_out, new, old, default)


@stage("decide")
def decide(version: int, ranker: Part, report: Report) -> str:
    run = current()
    trainings = run.ledger.rankers
    checkpoint = trainings.get(version).checkpoint
    # One write: a restarted run must not compare a promoted ranker with itself.
    trainings.update(
        version,
        part=ranker,
        report=report,
        promoted=not report.rejection_reason,
        outcome=Outcome.COMPLETED,
        detail="",
        checkpoint=None,
    )
    trainings.drop_pairs(version)
    if checkpoint:
        run.context.store.remove(checkpoint)
    shutil.rmtree(reward_files.work_folder(run.context, version), ignore_errors=True)
    accuracies = {"trained": report.trained, "default": report.default, "longer": report.longer}
    rows = [{"ranker": name, **accuracy.model_dump()} for name, accuracy in accuracies.items()]
    dispatch.publish_table(f"reward-v{version}", rows, "Accuracy on held-out votes")
    if report.rejection_reason:
        return f"Not promoted: {report.rejection_reason}."
    return f"Promoted {ranker.source.repo}."


def _default_scores(run: ActiveRun, repo: str, pairs: list[Pair]) -> Scores:
    from gpu.scoring.reward import RewardModel
    from gpu.scoring.reward_training import default_rewards, likelihoods, rewards

    context = run.context
    if is_default_ranker(repo):
        return default_rewards(context.hub.download_model(ENCODER, run.report), pairs, run.report)
    if repo == LOG_PROBABILITY_RANKER:
        with blame_setting("reward_baseline_repo"):
            baseline = context.hub.download_model(run.settings.reward_baseline_repo, run.report)
        return likelihoods(baseline, pairs, run.report)
    if trained := rankers.trained_ranker(context, repo):
        with context.store.local(context.store.uri(trained.artifact), run.report) as folder:
            return rewards(RewardModel(folder), pairs, run.report)
    with blame_setting("default_reward_repo"):
        folder = context.hub.download_model(repo, run.report)
    return rewards(RewardModel(folder), pairs, run.report)
