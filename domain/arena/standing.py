"""Where a model stands in the arena."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime

from pydantic import Field

from domain.values import Value

ELO = 400 / math.log(10)  # points for each unit of log-odds
CENTRE = 1000
PRIOR_SPREAD = 400  # points: the standard deviation of ratings before any vote


class Standing(Value):
    name: str
    rating: float
    low: float
    high: float
    # Against its own opponents, so a newcomer with few battles does not widen it.
    ci_half_width: float = Field(alias="doubt")
    battles: int
    wins: float  # A tie is half a win.
    group: int  # 1 is the largest. Groups never met, so their ratings do not compare.
    rank: int | None = None


class PastStanding(Standing):
    timestamp: datetime


class RetirementRules(Value):
    """Of retirement."""

    quota: int
    keep: int  # leaders, who stay
    z: float  # standard errors behind each leader, which is "clearly below"
    min_battles: int


class Retirement(Value):
    reason: str
    early: bool
    battles: int
    attempt: int  # the deployment that it ended
    floor: float | None = None  # of the family-friendly score, if it fell below that


def ranked(standings: Sequence[Standing], ineligible: Collection[str] = ()) -> list[Standing]:
    """A rank is one more than the number that are above beyond doubt, so close ones tie."""
    lows = defaultdict(list)
    for each in sorted(standings, key=lambda each: each.rating - each.ci_half_width):
        if each.name not in ineligible:
            lows[each.group].append(each.rating - each.ci_half_width)

    def rank(each: Standing) -> int | None:
        rivals = lows[each.group]
        above = len(rivals) - bisect_right(rivals, each.rating + each.ci_half_width)
        return None if each.name in ineligible else 1 + above

    return [each.model_copy(update={"rank": rank(each)}) for each in standings]
