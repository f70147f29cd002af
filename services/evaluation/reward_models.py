"""Stores, starts and resumes reward model trainings, from the API or from Prefect's UI."""

from collections import deque

from domain.arena.battle import Preference
from domain.chat.formatter import Formatter
from domain.errors import Conflict, InvalidInput
from domain.evaluation.preferences import Pair, read_pairs, require_enough
from domain.evaluation.reward_training import Training
from domain.formats.file_warnings import FileWarnings
from domain.submission.submission import ADMIN
from services.context import Context
from services.evaluation.kept_pairs import kept_pairs
from services.runs.subjects import TrainingSubject

MAX_VOTES = 50_000  # the newest


def record(
    context: Context, content: bytes, name: str, actor: str, kept: bool = False
) -> tuple[Training, list[str]]:
    """Queue a training on a preference file or, if `content` is empty, on the arena's votes.

    `kept` adds the pairs from chats with the model `arena`. Returns it with the file's warnings.
    """
    warnings = FileWarnings(name)
    pairs = read_pairs(content, name, warnings) if content else _votes(context)
    if kept:  # First, so that they are the ones to be left out if there are too many.
        pairs = _kept(context, warnings) + pairs
    if len(pairs) > MAX_VOTES:
        warnings.note("", f"only the last {MAX_VOTES:,} of {len(pairs):,} pairs are used.")
        pairs = pairs[-MAX_VOTES:]
    try:
        require_enough(pairs, context.settings.reward_min_votes)
    except InvalidInput as error:  # Skipped rows may be the reason.
        raise InvalidInput("\n".join([*warnings.lines(), error.cause]), error.remedy) from None
    training = context.ledger.rankers.create(pairs, context.settings.reward_base_repo, actor)
    return training, warnings.lines()


def start(context: Context, version: int) -> Training:
    TrainingSubject.load(context, "train-reward", version).start_if_queued()
    return context.ledger.rankers.get(version)


def resume(context: Context, version: int) -> Training:
    """Continue from the last checkpoint, unless the training is in progress."""
    rankers = context.ledger.rankers
    training = rankers.get(version)
    complete = [each for each in rankers.all() if each.version >= version and each.report]
    if complete:
        raise Conflict(f"{complete[0].name} is complete.", "Start a new training.")
    if training.outcome.open:
        return training
    context.ledger.runs.of_training(version).queue()
    return start(context, version)


def _kept(context: Context, warnings: FileWarnings) -> list[Pair]:
    newest = deque(map(Pair.of_vote, kept_pairs(context, ADMIN, Formatter())), maxlen=MAX_VOTES)
    if not newest:
        warnings.note("", "no chat with the model arena has a kept and a discarded reply.")
    return list(newest)


def _votes(context: Context) -> list[Pair]:
    owners = context.ledger.submissions.owners() if context.settings.ignore_own_votes else {}
    counted = (
        battle
        for battle in context.ledger.arena.won()
        if battle.developer_uid not in (owners.get(battle.a), owners.get(battle.b))
    )
    newest = deque(counted, maxlen=MAX_VOTES)
    return [Pair.of_vote(Preference.of(battle, Formatter())) for battle in newest]
