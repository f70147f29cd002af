"""When the verdict on a deployed submission is in."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from domain.arena.ratings import Ratings
from domain.arena.standing import Retirement, RetirementRules, Standing


@dataclass(frozen=True)
class Contestant:
    standing: Standing
    eligible: bool = True
    pinned: bool = False
    attempt: int = 1
    battles_before: int = 0  # when it was last retired: a redeploy earns it a fresh trial


def retirements(
    ratings: Ratings, entrants: Sequence[Contestant], rules: RetirementRules
) -> dict[str, Retirement]:
    """Leaders go by the low end of their interval, so that a lucky newcomer displaces nobody."""
    groups = defaultdict(list)
    for entrant in sorted(
        entrants, key=lambda e: (not e.eligible, e.standing.ci_half_width - e.standing.rating)
    ):
        groups[entrant.standing.group].append(entrant)
    verdicts = {}
    for group in groups.values():
        leaders = [leader.standing.name for leader in group[: rules.keep]]
        for entrant in group[rules.keep :]:
            if not entrant.pinned and (verdict := _verdict(ratings, entrant, leaders, rules)):
                verdicts[entrant.standing.name] = verdict
    return verdicts


def _verdict(
    ratings: Ratings, entrant: Contestant, leaders: list[str], rules: RetirementRules
) -> Retirement | None:
    own = entrant.standing
    battles = ratings.evidence(own.name)
    fresh = battles - entrant.battles_before
    if fresh >= rules.quota:
        reason = (
            f"it has had its quota of {rules.quota:,} battles and is not in the top {rules.keep}"
        )
    elif fresh < rules.min_battles:
        return None
    elif (behind := min(ratings.lead(leader, own.name) for leader in leaders)) >= rules.z:
        reason = (
            f"after {own.battles:,} battles it is at least {behind:.1f} standard errors below "
            f"{' and '.join(leaders)}"
        )
    else:
        return None
    return Retirement(
        reason=f"retired at {own.rating:.0f} ({own.low:.0f} to {own.high:.0f}): {reason}",
        early=fresh < rules.quota,
        battles=battles,
        attempt=entrant.attempt,
    )
