"""Decides which deployed submissions to retire from the arena."""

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
    battles_before: int = 0  # at its last retirement: a redeploy restarts the count


def retirements(
    ratings: Ratings, entrants: Sequence[Contestant], rules: RetirementRules
) -> dict[str, Retirement]:
    """Leaders are ranked by their interval's lower bound, so a lucky newcomer displaces none."""

    def best_first(entrant: Contestant) -> tuple[bool, float]:
        lower_bound = entrant.standing.rating - entrant.standing.ci_half_width
        return not entrant.eligible, -lower_bound

    groups = defaultdict(list)
    for entrant in sorted(entrants, key=best_first):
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
    standing = entrant.standing
    battles = ratings.weighted_battles(standing.name)
    new_battles = battles - entrant.battles_before
    if new_battles >= rules.quota:
        reason = (
            f"it reached its quota of {rules.quota:,} battles and is not in the top {rules.keep}"
        )
    elif new_battles < rules.min_battles:
        return None
    else:
        behind = min(ratings.z_score(leader, standing.name) for leader in leaders)
        if behind < rules.z:
            return None
        reason = (
            f"after {standing.battles:,} battles it is at least {behind:.1f} standard errors below "
            f"{' and '.join(leaders)}"
        )
    interval = f"{standing.low:.0f} to {standing.high:.0f}"
    return Retirement(
        reason=f"retired at {standing.rating:.0f} ({interval}): {reason}",
        early=new_battles < rules.quota,
        battles=battles,
        attempt=entrant.attempt,
    )
