"""Rates the submissions by people's votes, and retires those that have lost."""

from contextlib import suppress
from datetime import timedelta

import pandas as pd

from domain.arena.length_control import LengthControlledRatings
from domain.arena.ratings import Ratings
from domain.arena.retirement import Contestant, retirements
from domain.arena.selection import adjusted_standings
from domain.arena.standing import Retirement, Standing, ranked
from domain.errors import Cancelled, Conflict
from domain.submission.leaderboard import HUMAN_BOARD, LENGTH_BOARD
from domain.submission.lifecycle import Status
from domain.submission.record_rules import ineligible_reason
from domain.submission.submission import ADMIN, Submission, model_families
from flows.support.decorators import paddock_flow
from flows.support.stages import stage, wait_for_all
from flows.support.tables import publish_standings
from services.arena.chat.keep_rates import publish_keep_rates
from services.arena.retirement import below_floor, past_grace
from services.arena.screening import counted_votes, update_flags
from services.runs.run import current
from services.runs.subjects import start_due_flows


@paddock_flow()
def leaderboard() -> str:
    """Rate the submissions by people's votes, and retire those that have lost."""
    screened = screen_voters.submit()
    unsafe = enforce_floor.submit()
    wait_for_all([screened, unsafe])
    votes = screened.result()
    ratings = fit(votes)
    standings = snapshot(ratings, control_for_length(votes), wait_for=[unsafe])
    losers = retire(ratings, standings)
    torn_down = tear_down_retired(wait_for=[losers])
    fit_keep_rates(wait_for=[screened])
    retired = len(unsafe.result()) + len(losers)
    return f"{len(ratings.names)} rated, {retired} retired, {len(torn_down)} torn down."


@stage("screen voters")
def screen_voters() -> pd.DataFrame:
    """Return the votes that count."""
    run = current()
    for finding in update_flags(run.context):
        run.log(f"Flagged {finding.source}, which {finding.reason}.", "WARNING")
    return counted_votes(run.context)


@stage("fit ratings")
def fit(votes: pd.DataFrame) -> Ratings:
    return Ratings(votes)


@stage("control for length")
def control_for_length(votes: pd.DataFrame) -> LengthControlledRatings:
    return LengthControlledRatings(votes)


@stage("fit keep rates")
def fit_keep_rates() -> None:
    publish_keep_rates(current().context)


@stage("enforce the floor")
def enforce_floor() -> list[str]:
    """Retire the submissions that score below `friendly_floor`, even leaders and pinned ones."""
    run = current()
    floor = run.settings.friendly_floor
    retired = []
    for submission, share in below_floor(run.context):
        reason = f"its family-friendly score, {share}, is below the floor of {floor:g}"
        standing = run.ledger.leaderboards.standings([submission.id]).get(submission.id)
        retirement = Retirement(
            reason=reason,
            early=False,
            battles=standing.battles if standing else 0,
            attempt=submission.attempt,
            floor=floor,
        )
        _change_status(submission, Status.INACTIVE, reason, retirement)
        retired.append(submission.id)
    return retired


@stage("snapshot")
def snapshot(ratings: Ratings, controlled: LengthControlledRatings) -> dict[str, Standing]:
    run = current()
    anchor = _anchor()
    if anchor and anchor not in ratings.names:
        run.log(f"The anchor {anchor!r} has no battles, so the mean rating is 1000.", "WARNING")
    elif anchor and controlled.names and anchor not in controlled.names:
        run.log(f"The anchor {anchor!r} has no length-controlled rating to fix.", "WARNING")
    submissions = run.ledger.submissions.visible_to(ADMIN)
    retired = {each.id: each.retired for each in submissions if each.retired}
    families = model_families(submissions)
    unranked = adjusted_standings(ratings, anchor, retired, families)
    battles = {each.name: each.battles for each in unranked}
    ineligible = {
        each.id
        for each in submissions
        if ineligible_reason(each, battles.get(each.id, 0), run.settings.thresholds)
    }
    standings = ranked(unranked, ineligible)
    boards = run.ledger.leaderboards
    effect = controlled.effect
    boards.publish(
        LENGTH_BOARD,
        adjusted_standings(controlled, anchor, retired, families),
        effect.votes,
        length_effect=effect if effect.votes else None,
    )
    votes = sum(battles.values()) // 2
    if boards.publish(HUMAN_BOARD, standings, votes, run.ledger.voters.left_out()):
        publish_standings("leaderboard", standings, "Ratings by people's votes")
    return {each.name: each for each in standings}


@stage("retire")
def retire(ratings: Ratings, standings: dict[str, Standing]) -> list[str]:
    run = current()
    deployed = {each.id: each for each in run.ledger.submissions.with_status(Status.DEPLOYED)}
    protected = run.ledger.aliases.protected()
    anchor = _anchor()
    contestants = [
        Contestant(
            standings[name],
            eligible=standings[name].rank is not None,
            pinned=submission.pinned or name == anchor or name in protected,
            attempt=submission.attempt,
            battles_before=submission.retirement.battles if submission.retirement else 0,
        )
        for name, submission in deployed.items()
        if name in standings
    ]
    losers = retirements(ratings, contestants, run.settings.retirement)
    for name, retirement in losers.items():
        _change_status(deployed[name], Status.INACTIVE, retirement.reason, retirement)
    return list(losers)


@stage("tear down retired")
def tear_down_retired() -> list[str]:
    run = current()
    grace = timedelta(seconds=run.settings.retire_grace)
    expired = past_grace(run.context)
    for submission in expired:
        _change_status(submission, Status.TORNDOWN, f"retired for more than {grace}")
    return [submission.id for submission in expired]


def _anchor() -> str | None:
    run = current()
    return run.settings.anchor and run.ledger.aliases.resolve(run.settings.anchor)


def _change_status(
    old: Submission, status: Status, reason: str, retirement: Retirement | None = None
) -> None:
    context = current().context
    with suppress(Conflict, Cancelled):  # Its owner has changed the status meanwhile.
        new = context.ledger.submissions.transition(
            old.id, status, "leaderboard", reason, attempt=old.attempt, retirement=retirement
        )
        start_due_flows(context, new)
