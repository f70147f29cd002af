"""fit ratings → snapshot → retire → tear down those whose grace period is over"""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from prefect import flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State
from prefect.states import Completed, Failed

from domain.errors import Cancelled, Conflict, PaddockError
from domain.friendliness import Share
from domain.leaderboard import HUMAN
from domain.lifecycle import Status
from domain.ratings import Ratings
from domain.record_rules import ineligible_reason
from domain.retirement import Entrant, retirements
from domain.standing import Retirement, Standing, ranked
from domain.submission import ADMIN, Submission
from domain.tally import capped, vote_frame, without_own
from flows import actions, dispatch, quiet, recovery
from flows.world import World

TABLE_ROWS = 200

quiet.drop_expected_tracebacks()


@flow
def leaderboard() -> State:
    """Rate the submissions by people's votes, and retire those whose verdict is in."""
    world = World.load()
    try:
        with recovery.heartbeat(world), world.ledger.locks.hold("leaderboard", "another run"):
            ratings, unfriendly = fit(world), enforce_floor(world)
            retired = unfriendly + retire(world, ratings, snapshot(world, ratings))
            ended = tear_down_retired(world)
    except PaddockError as error:
        return Failed(message=str(error))
    rated = len(ratings.names)
    return Completed(message=f"{rated} rated, {len(retired)} retired, {len(ended)} torn down.")


@task(task_run_name="fit ratings", cache_policy=NO_CACHE)
def fit(world: World) -> Ratings:
    settings = world.settings
    votes = vote_frame(world.ledger.arena.votes(), extra=["developer_uid"])
    if settings.ignore_own_votes:
        votes = without_own(votes, world.ledger.submissions.owners())
    return Ratings(capped(votes, settings.voter_cap) if settings.voter_cap else votes)


@task(task_run_name="enforce the floor", cache_policy=NO_CACHE)
def enforce_floor(world: World) -> list[str]:
    """Leaders and pinned submissions are not spared."""
    floor, retired = world.settings.friendly_floor, []
    for each, share in below_floor(world):
        reason = f"its family-friendly score, {share}, lies below the floor of {floor:g}"
        standing = world.ledger.boards.standings([each.id]).get(each.id)
        battles = standing.battles if standing else 0
        verdict = Retirement(
            reason=reason, early=False, battles=battles, attempt=each.attempt, floor=floor
        )
        _change(world, each, Status.INACTIVE, reason, verdict)
        retired.append(each.id)
    return retired


def below_floor(world: World) -> Iterator[tuple[Submission, Share]]:
    """A first score counts when it is complete, and from then on whatever runs are open.

    A look at each of its batches would retire far more by bad luck than one in forty.
    """
    settings, ledger = world.settings, world.ledger
    if settings.friendly_floor is None:
        return
    scoring = {name for name, run in ledger.journal.open_runs() if run.flow == "score"}
    method = ledger.scoring.method()
    for each in ledger.submissions.with_status(Status.DEPLOYED):
        if each.score and (share := each.share_below(settings.friendly_floor, method)):
            enough = each.score.samples >= settings.score_samples
            if (
                enough
                or share.honest_error <= settings.score_target_error
                or each.id not in scoring
            ):
                yield each, share


@task(task_run_name="snapshot", cache_policy=NO_CACHE)
def snapshot(world: World, ratings: Ratings) -> dict[str, Standing]:
    anchor = world.settings.anchor
    if anchor and anchor not in ratings.names:
        get_run_logger().warning("The anchor %r has no battles, so the mean is 1000.", anchor)
    submissions = world.ledger.submissions.visible_to(ADMIN)
    cut_short = {each.id for each in submissions if each.retired and each.retired.early}
    unranked = ratings.standings(anchor, cut_short)
    battles = {each.name: each.battles for each in unranked}
    ineligible = {
        each.id
        for each in submissions
        if ineligible_reason(each, battles.get(each.id, 0), world.settings.standards)
    }
    standings = ranked(unranked, ineligible)
    if world.ledger.boards.publish(HUMAN, standings, votes=sum(battles.values()) // 2):
        publish_table("leaderboard", standings, "Ratings by people's votes")
    return {each.name: each for each in standings}


@task(task_run_name="retire", cache_policy=NO_CACHE)
def retire(world: World, ratings: Ratings, standings: dict[str, Standing]) -> list[str]:
    deployed = {each.id: each for each in world.ledger.submissions.with_status(Status.DEPLOYED)}
    entrants = [
        Entrant(
            standings[name],
            eligible=standings[name].rank is not None,
            pinned=each.pinned or name == world.settings.anchor,
            attempt=each.attempt,
            battles_before=each.retirement.battles if each.retirement else 0,
        )
        for name, each in deployed.items()
        if name in standings
    ]
    verdicts = retirements(ratings, entrants, world.settings.retirement)
    for name, verdict in verdicts.items():
        _change(world, deployed[name], Status.INACTIVE, verdict.reason, verdict)
    return list(verdicts)


@task(task_run_name="tear down retired", cache_policy=NO_CACHE)
def tear_down_retired(world: World) -> list[str]:
    ended = list(past_grace(world))
    for each in ended:
        grace = timedelta(seconds=world.settings.retire_grace)
        _change(world, each, Status.TORNDOWN, f"retired for more than {grace}")
    return [each.id for each in ended]


def past_grace(world: World) -> Iterator[Submission]:
    submissions = world.ledger.submissions
    for each in submissions.with_status(Status.INACTIVE):
        if each.retired and not each.pinned:
            since = submissions.history(each.id)[-1].timestamp
            if (datetime.now(UTC) - since).total_seconds() >= world.settings.retire_grace:
                yield each


def publish_table(key: str, standings: list[Standing], description: str) -> None:
    rows = [
        each.model_dump(exclude={"doubt"})
        | {name: round(getattr(each, name)) for name in ("rating", "low", "high")}
        for each in standings[:TABLE_ROWS]
    ]
    dispatch.publish(rows, key, description)


def _change(
    world: World, old: Submission, status: Status, reason: str, verdict: Retirement | None = None
) -> None:
    with suppress(Conflict, Cancelled):  # Its owner has changed it meanwhile.
        new = world.ledger.submissions.transition(
            old.id, status, "leaderboard", reason, attempt=old.attempt, retirement=verdict
        )
        actions.start_due(world, new)
