"""A model's rating and rank in the arena, and the types that describe retirement."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime

from pydantic import Field

from domain.values import Value

ELO = 400 / math.log(10)  # rating points per unit of log-odds
CENTRE = 1000
PRIOR_SPREAD = 400  # the prior's standard deviation, in rating points


class Standing(Value):
    name: str
    rating: float
    low: float
    high: float
    # Relative to the battle-weighted mean, so a newcomer with few battles does not widen it.
    ci_half_width: float = Field(alias="doubt")
    battles: int
    wins: float  # A tie is half a win.
    group: int  # 1 is the largest. Groups have never met, so their ratings are not comparable.
    rank: int | None = None


class PastStanding(Standing):
    timestamp: datetime


class LengthEffect(Value):
    """The voters' taste for length: a reply gains `coefficient` · (a - b) / (a + b) points."""

    coefficient: float
    low: float
    high: float
    votes: int  # in the fit
    votes_without_lengths: int  # left out of it

    def __str__(self) -> str:
        points, low, high = (round(each / 3) for each in (self.coefficient, self.low, self.high))
        return (
            f"A reply twice as long as the other is worth {points:+} rating points "
            f"(95% interval {low:+} to {high:+})."
        )


class RetirementRules(Value):
    quota: int  # battles after which a submission retires, unless it is a leader
    keep: int  # the number of leaders, which are never retired
    z: float  # standard errors below every leader at which a submission retires early
    min_battles: int


class Retirement(Value):
    reason: str
    early: bool
    battles: int
    attempt: int  # the deployment that it ended
    floor: float | None = None  # the minimum family-friendly score, if that was the reason


def ranked(standings: Sequence[Standing], ineligible: Collection[str] = ()) -> list[Standing]:
    """Rank = 1 + the number of models that are significantly better, so close models tie."""
    lows = defaultdict(list)
    for each in sorted(standings, key=lambda each: each.rating - each.ci_half_width):
        if each.name not in ineligible:
            lows[each.group].append(each.rating - each.ci_half_width)

    def rank(each: Standing) -> int | None:
        rivals = lows[each.group]
        above = len(rivals) - bisect_right(rivals, each.rating + each.ci_half_width)
        return None if each.name in ineligible else 1 + above

    return [each.model_copy(update={"rank": rank(each)}) for each in standings]
