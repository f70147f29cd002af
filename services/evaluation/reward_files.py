"""A training's files in the store: its checkpoints, and the trained ranker."""

from pathlib import Path
from typing import TYPE_CHECKING

from domain.deployment.artifact import Manifest, ModelFacts
from domain.deployment.source import Access
from domain.evaluation.reward_training import Training
from domain.submission.plan import Part
from services.context import Context
from services.submissions.planning import examine
from services.submissions.sources import prepare_layout

if TYPE_CHECKING:
    from gpu.scoring.reward_training import Trainer

_CHECKPOINT = ModelFacts(architecture="checkpoint", num_parameters=0, context_length=None)


def work_folder(context: Context, version: int) -> Path:
    return context.build_folder(f"reward-v{version}")


def save_checkpoint(context: Context, version: int, trainer: "Trainer") -> None:
    """Replace the last checkpoint. It goes to the store, since a pod's disk is lost with it."""
    previous = context.ledger.rankers.get(version).checkpoint
    key = f"checkpoint-reward-v{version}-{trainer.step}"
    file = trainer.save_state(work_folder(context, version))
    _upload(context, key, [file], _CHECKPOINT)
    file.unlink()  # The store may hold a hard link to it, which the next save would overwrite.
    context.ledger.rankers.update(version, checkpoint=key)
    if previous:
        context.store.remove(previous)


def save_ranker(context: Context, training: Training, folder: Path) -> Part:
    access = Access(admin=True)
    source = context.hub.resolve(str(folder), None, access)
    facts = examine(source, prepare_layout(context.hub, source, None, access), "ranker")
    named = source.model_copy(update={"repo": training.name})
    ranker = Part(source=named, facts=facts, quantization="ranker")
    _upload(context, ranker.artifact, [folder / name for name in source.files], facts)
    return ranker


def _upload(context: Context, key: str, files: list[Path], facts: ModelFacts) -> None:
    for file in files:
        context.store.put(key, file)
    sizes = {file.name: file.stat().st_size for file in files}
    manifest = Manifest(quantization="ranker", source_key=key, facts=facts, files=sizes)
    context.store.commit(key, manifest)
