"""Which ranker is the default, and requests to train a new one."""

from collections import deque
from functools import partial

from domain.arena.battle import Preference
from domain.chat.formatter import Formatter
from domain.errors import Conflict, NotFound, PaddockError
from domain.evaluation.preferences import Pair, read_pairs, require_enough
from domain.evaluation.reward_training import TRAINED, Training
from domain.submission.plan import Part
from domain.submission.submission import Outcome
from services.context import Context
from services.runs import dispatch

MAX_VOTES = 50_000  # the newest


def default_ranker(context: Context) -> str | None:
    """None is the built-in one."""
    promoted = context.ledger.rankers.promoted()
    return promoted.name if promoted else context.settings.default_reward_repo


def trained_part(context: Context, repo: str) -> Part | None:
    """None if the name is not that of a trained ranker."""
    if not repo.startswith(TRAINED):
        return None
    for training in context.ledger.rankers.all():
        if training.name == repo and training.part:
            return training.part
    raise NotFound(f"{repo} has not been trained.", "`paddock rankers` lists those that have.")


def record(context: Context, content: bytes, name: str, actor: str) -> Training:
    """From a file's preferences, or without one, from people's votes in the arena."""
    pairs = read_pairs(content, name)[-MAX_VOTES:] if content else _votes(context)
    require_enough(pairs, context.settings.reward_min_votes)
    return context.ledger.rankers.create(pairs, context.settings.reward_base_repo, actor)


def start(context: Context, version: int) -> Training:
    def failed(error: PaddockError) -> None:
        context.ledger.rankers.update(version, detail=f"queued. {error}")

    gpu_class = next(iter(context.slots))
    dispatch.in_background(partial(dispatch.start_training, version, gpu_class), failed)
    return context.ledger.rankers.get(version)


def resume(context: Context, version: int) -> Training:
    """Take it up from its last checkpoint, unless it is under way."""
    rankers = context.ledger.rankers
    training = rankers.get(version)
    for later in (each for each in rankers.all() if each.version >= version and each.report):
        raise Conflict(f"{later.name} is complete.", "Start a new training.")
    if training.outcome.open:
        return training
    rankers.update(version, outcome=Outcome.QUEUED, failure=None)
    return start(context, version)


def _votes(context: Context) -> list[Pair]:
    owners = context.ledger.submissions.owners() if context.settings.ignore_own_votes else {}
    counted = (
        battle
        for battle in context.ledger.arena.won()
        if battle.developer_uid not in (owners.get(battle.a), owners.get(battle.b))
    )
    return [Pair.of_vote(Preference.of(each, Formatter())) for each in deque(counted, MAX_VOTES)]
