"""Which ranker is the default, and requests to train a new one."""

from collections import deque
from functools import partial

from domain.battle import Preference
from domain.errors import Conflict, NotFound, PaddockError
from domain.formatter import Formatter
from domain.plan import Part
from domain.preferences import Pair, read_pairs, require_enough
from domain.ranker import TRAINED, Training
from domain.submission import Outcome
from flows import dispatch
from flows.world import World

MOST_VOTES = 50_000  # the newest


def default_ranker(world: World) -> str | None:
    """None is the built-in one."""
    promoted = world.ledger.rankers.promoted()
    return promoted.name if promoted else world.settings.default_reward_repo


def trained_part(world: World, repo: str) -> Part | None:
    """None if the name is not that of a trained ranker."""
    if not repo.startswith(TRAINED):
        return None
    for training in world.ledger.rankers.all():
        if training.name == repo and training.part:
            return training.part
    raise NotFound(f"{repo} has not been trained.", "`paddock rankers` lists those that have.")


def record(world: World, content: bytes, name: str, actor: str) -> Training:
    """From a file's preferences, or without one, from people's votes in the arena."""
    pairs = read_pairs(content, name)[-MOST_VOTES:] if content else _votes(world)
    require_enough(pairs, world.settings.reward_min_votes)
    return world.ledger.rankers.create(pairs, world.settings.reward_base_repo, actor)


def start(world: World, version: int) -> Training:
    def failed(error: PaddockError) -> None:
        world.ledger.rankers.update(version, detail=f"queued. {error}")

    gpu_class = next(iter(world.slots))
    dispatch.in_background(partial(dispatch.start_training, version, gpu_class), failed)
    return world.ledger.rankers.get(version)


def resume(world: World, version: int) -> Training:
    """Take it up from its last checkpoint, unless it is under way."""
    rankers = world.ledger.rankers
    training = rankers.get(version)
    for later in (each for each in rankers.all() if each.version >= version and each.report):
        raise Conflict(f"{later.name} is complete.", "Start a new training.")
    if training.outcome.open:
        return training
    rankers.update(version, outcome=Outcome.QUEUED, failure=None)
    return start(world, version)


def _votes(world: World) -> list[Pair]:
    owners = world.ledger.submissions.owners() if world.settings.ignore_own_votes else {}
    counted = (
        battle
        for battle in world.ledger.arena.won()
        if battle.developer_uid not in (owners.get(battle.a), owners.get(battle.b))
    )
    return [Pair.of_vote(Preference.of(each, Formatter())) for each in deque(counted, MOST_VOTES)]
