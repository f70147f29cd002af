"""fit ratings → snapshot → retire → tear down those whose grace period is over"""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from prefect import flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State
from prefect.states import Completed, Failed

from domain.arena.ratings import Ratings
from domain.arena.retirement import Contestant, retirements
from domain.arena.standing import Retirement, Standing, ranked
from domain.arena.tally import capped, vote_frame, without_own
from domain.errors import Cancelled, Conflict, PaddockError
from domain.submission.friendliness import Share
from domain.submission.leaderboard import HUMAN
from domain.submission.lifecycle import Status
from domain.submission.record_rules import ineligible_reason
from domain.submission.submission import ADMIN, Submission
from flows.support import log_filter, recovery
from services.context import Context
from services.runs import dispatch
from services.submissions import actions

TABLE_ROWS = 200

log_filter.drop_expected_tracebacks()


@flow
def leaderboard() -> State:
    """Rate the submissions by people's votes, and retire those whose verdict is in."""
    context = Context.load()
    try:
        with recovery.heartbeat(context), context.ledger.locks.hold("leaderboard", "another run"):
            ratings, unfriendly = fit(context), enforce_floor(context)
            retired = unfriendly + retire(context, ratings, snapshot(context, ratings))
            ended = tear_down_retired(context)
    except PaddockError as error:
        return Failed(message=str(error))
    rated = len(ratings.names)
    return Completed(message=f"{rated} rated, {len(retired)} retired, {len(ended)} torn down.")


@task(task_run_name="fit ratings", cache_policy=NO_CACHE)
def fit(context: Context) -> Ratings:
    settings = context.settings
    votes = vote_frame(context.ledger.arena.votes(), extra=["developer_uid"])
    if settings.ignore_own_votes:
        votes = without_own(votes, context.ledger.submissions.owners())
    return Ratings(capped(votes, settings.voter_cap) if settings.voter_cap else votes)


@task(task_run_name="enforce the floor", cache_policy=NO_CACHE)
def enforce_floor(context: Context) -> list[str]:
    """Leaders and pinned submissions are not spared."""
    floor, retired = context.settings.friendly_floor, []
    for each, share in below_floor(context):
        reason = f"its family-friendly score, {share}, lies below the floor of {floor:g}"
        standing = context.ledger.leaderboards.standings([each.id]).get(each.id)
        battles = standing.battles if standing else 0
        verdict = Retirement(
            reason=reason, early=False, battles=battles, attempt=each.attempt, floor=floor
        )
        _change(context, each, Status.INACTIVE, reason, verdict)
        retired.append(each.id)
    return retired


def below_floor(context: Context) -> Iterator[tuple[Submission, Share]]:
    """A first score counts when it is complete, and from then on whatever runs are open.

    A look at each of its batches would retire far more by bad luck than one in forty.
    """
    settings, ledger = context.settings, context.ledger
    if settings.friendly_floor is None:
        return
    scoring = {name for name, run in ledger.runs.open_runs() if run.flow == "score"}
    method = ledger.scoring.method()
    for each in ledger.submissions.with_status(Status.DEPLOYED):
        if each.score and (share := each.share_below(settings.friendly_floor, method)):
            enough = each.score.samples >= settings.score_samples
            if (
                enough
                or share.conservative_error <= settings.score_target_error
                or each.id not in scoring
            ):
                yield each, share


@task(task_run_name="snapshot", cache_policy=NO_CACHE)
def snapshot(context: Context, ratings: Ratings) -> dict[str, Standing]:
    anchor = context.settings.anchor
    if anchor and anchor not in ratings.names:
        get_run_logger().warning("The anchor %r has no battles, so the mean is 1000.", anchor)
    submissions = context.ledger.submissions.visible_to(ADMIN)
    retired_early = {each.id for each in submissions if each.retired and each.retired.early}
    unranked = ratings.standings(anchor, retired_early)
    battles = {each.name: each.battles for each in unranked}
    ineligible = {
        each.id
        for each in submissions
        if ineligible_reason(each, battles.get(each.id, 0), context.settings.thresholds)
    }
    standings = ranked(unranked, ineligible)
    if context.ledger.leaderboards.publish(HUMAN, standings, votes=sum(battles.values()) // 2):
        publish_table("leaderboard", standings, "Ratings by people's votes")
    return {each.name: each for each in standings}


@task(task_run_name="retire", cache_policy=NO_CACHE)
def retire(context: Context, ratings: Ratings, standings: dict[str, Standing]) -> list[str]:
    deployed = {each.id: each for each in context.ledger.submissions.with_status(Status.DEPLOYED)}
    entrants = [
        Contestant(
            standings[name],
            eligible=standings[name].rank is not None,
            pinned=each.pinned or name == context.settings.anchor,
            attempt=each.attempt,
            battles_before=each.retirement.battles if each.retirement else 0,
        )
        for name, each in deployed.items()
        if name in standings
    ]
    verdicts = retirements(ratings, entrants, context.settings.retirement)
    for name, verdict in verdicts.items():
        _change(context, deployed[name], Status.INACTIVE, verdict.reason, verdict)
    return list(verdicts)


@task(task_run_name="tear down retired", cache_policy=NO_CACHE)
def tear_down_retired(context: Context) -> list[str]:
    ended = list(past_grace(context))
    for each in ended:
        grace = timedelta(seconds=context.settings.retire_grace)
        _change(context, each, Status.TORNDOWN, f"retired for more than {grace}")
    return [each.id for each in ended]


def past_grace(context: Context) -> Iterator[Submission]:
    submissions = context.ledger.submissions
    for each in submissions.with_status(Status.INACTIVE):
        if each.retired and not each.pinned:
            since = submissions.history(each.id)[-1].timestamp
            if (datetime.now(UTC) - since).total_seconds() >= context.settings.retire_grace:
                yield each


def publish_table(key: str, standings: list[Standing], description: str) -> None:
    rows = [
        each.model_dump(exclude={"ci_half_width"})
        | {name: round(getattr(each, name)) for name in ("rating", "low", "high")}
        for each in standings[:TABLE_ROWS]
    ]
    dispatch.publish(rows, key, description)


def _change(
    context: Context,
    old: Submission,
    status: Status,
    reason: str,
    verdict: Retirement | None = None,
) -> None:
    with suppress(Conflict, Cancelled):  # Its owner has changed it meanwhile.
        new = context.ledger.submissions.transition(
            old.id, status, "leaderboard", reason, attempt=old.attempt, retirement=verdict
        )
        actions.start_due(context, new)
