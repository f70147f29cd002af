"""Opens battles: picks two submissions, and has both reply."""

import secrets
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime

from numpy.random import default_rng

from domain.battle import Battle, BattleRequest
from domain.conversation import Conversation
from domain.errors import Conflict, Interrupted, PaddockError, ReplicaError, Unavailable
from domain.lifecycle import Status
from domain.pairing import draw
from domain.resources import Serving
from domain.slots import Occupant
from domain.submission import Developer, Submission
from flows import serving
from flows.chat import chat, chat_when_awake
from flows.world import World

Pair = tuple[Submission, Submission]


def open_battle(world: World, request: BattleRequest, developer: Developer) -> Battle:
    """Each turn draws a new pair, since a vote reveals the last."""
    arena = world.ledger.arena
    voter = arena.pseudonym(developer.uid, request.user_id)
    if request.after is None:
        conversation = request.conversation
        named = request.conversation_id and (developer.uid, request.conversation_id)
        conversation_id = arena.pseudonym(named or secrets.token_hex())
    else:
        earlier = arena.battle(request.after, developer.uid)
        conversation = earlier.continued(request.message or "")
        conversation_id = earlier.conversation_id
        voter = voter if request.user_id else earlier.voter

    (a, b), best = _pairs(world)
    reply_a, reply_b = _replies(world, (a, b), conversation)
    _rotate_in(world, best, after=world.settings.arena_rotation)
    battle = Battle(
        id=secrets.token_hex(16),
        timestamp=datetime.now(UTC),
        developer_uid=developer.uid,
        voter=voter,
        conversation_id=conversation_id,
        conversation=conversation,
        a=a.id,
        b=b.id,
        reply_a=reply_a,
        reply_b=reply_b,
    )
    arena.open(battle)
    return battle


def _pairs(world: World) -> tuple[Pair, Pair]:
    """The pair that battles now, awake if there is one, and the best pair of all."""
    deployed = world.ledger.submissions.with_status(Status.DEPLOYED)
    deployed = [each for each in deployed if _fit_together(world, [each])]
    if len(deployed) < 2:
        raise Conflict(f"A battle needs two deployed submissions, and there are {len(deployed)}.")
    standings = world.ledger.boards.standings([each.id for each in deployed])

    def pick(among: Sequence[Submission]) -> Pair:
        [(a, b)] = draw([standings.get(each.id) for each in among], default_rng())
        return among[a], among[b]

    keys, best = world.ledger.slots.awake(), pick(deployed)
    awake = [each for each in deployed if {s.key for s in each.planned.servings} <= keys]
    if len(awake) >= 2:
        return pick(awake), best
    if not _fit_together(world, best):
        return best, best
    _rotate_in(world, best, after=0)
    raise Unavailable("The replicas for a battle are waking.", "Try again in a moment.")


def _rotate_in(world: World, pair: Pair, after: float) -> None:
    """Wake the pair if a slot is free, or none has changed hands for `after` seconds."""

    def is_due(gpu_class: str) -> bool:
        holders, waiters = world.ledger.slots.of(gpu_class)
        moving = waiters or any(h.occupant is Occupant.LOADING and h.users for h in holders)
        ages = [(datetime.now(UTC) - holder.since).total_seconds() for holder in holders]
        return not moving and (len(holders) < world.slots[gpu_class] or min(ages) >= after)

    awake = world.ledger.slots.awake()
    classes = {each.gpu_class for each in _servings(pair) if each.key not in awake}
    if classes and all(map(is_due, classes)):
        with suppress(PaddockError):  # It is in the log of whoever failed.
            serving.wake(world, _servings(pair if _fit_together(world, pair) else pair[:1]))


def _replies(world: World, pair: Pair, conversation: Conversation) -> tuple[str, str]:
    together = _fit_together(world, pair)

    def answer(submission: Submission) -> str:
        try:
            if together:
                return chat(world, submission, conversation).model_output
            return chat_when_awake(world, submission.id, conversation).model_output
        except Unavailable:
            raise
        except (ReplicaError, Interrupted) as error:
            world.ledger.journal.write([submission.id], "WARNING", f"A battle is void: {error}")
            raise ReplicaError(
                "A replica failed, so the battle is void.", "Open another."
            ) from None
        except Conflict:
            raise Unavailable("A submission has just left the arena.", "Try again.") from None

    with ThreadPoolExecutor(2) as pool:
        reply_a, reply_b = pool.map(answer, pair)
    return reply_a, reply_b


def _fit_together(world: World, pair: Sequence[Submission]) -> bool:
    """If not, they take turns in the slots, and the voter waits."""
    with suppress(Conflict):
        serving.check_room(world, _servings(pair))
        return True
    return False


def _servings(pair: Sequence[Submission]) -> set[Serving]:
    return {serving for submission in pair for serving in submission.planned.servings}
