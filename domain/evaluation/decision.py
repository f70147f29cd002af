"""Decides between two contestants: by their defects, or else by the judge."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, pvariance
from typing import Literal, NamedTuple, Self

from pydantic import Field

from domain.arena.standing import Standing
from domain.chat.defects import Defect
from domain.evaluation.exchange import Round
from domain.submission.friendliness import MAX_UNUSABLE, Z
from domain.values import Value

# One-sided. It is low because the judge's test adds 2.5% to the chance of a false verdict.
DEFECT_SIGNIFICANCE = 0.01
TOO_CLOSE = "Too close to call"

Chat = Sequence[Round]  # the rounds of one conversation, which are not independent


class WinRate(Value):
    """The first contestant's win rate. A tie counts as half a win."""

    rate: float
    low: float
    high: float
    conversations: int

    @classmethod
    def of(cls, scores: Sequence[float]) -> "WinRate":
        """Agresti-Coull interval: two added wins and losses widen it for few or equal scores."""
        rate = fmean(scores)
        padded = [*scores, 0, 0, 1, 1]
        centre = fmean(padded)
        margin = Z * math.sqrt(pvariance(padded) / len(padded))
        low = max(0, min(rate, centre - margin))
        high = min(1, max(rate, centre + margin))
        return cls(rate=rate, low=low, high=high, conversations=len(scores))

    @classmethod
    def by_judge(cls, chats: Sequence[Chat]) -> "WinRate | None":
        judged = ([each.score for each in chat if each.score is not None] for chat in chats)
        scores = [fmean(each) for each in judged if each]
        return cls.of(scores) if scores else None

    @property
    def of_the_other(self) -> "WinRate":
        changes = {"rate": 1 - self.rate, "low": 1 - self.high, "high": 1 - self.low}
        return self.model_copy(update=changes)

    def __str__(self) -> str:
        return (
            f"{self.rate:.0%} (95% interval {self.low:.0%} to {self.high:.0%}) "
            f"of {self.conversations:,} conversation{'' if self.conversations == 1 else 's'}"
        )


class _Finding(NamedTuple):
    winner: str | None  # None if the difference is not significant
    text: str


class Decision(Value):
    verdict: str
    reason: str
    winner: str | None = None
    decided_by: Literal["defects", "judge"] | None = None
    a_is_worse: bool = False
    disagreement: str | None = Field(default=None, description="Between defects and the judge.")
    incomplete: str | None = Field(
        default=None, description="Set if too many conversations have no verdict to rely on it."
    )
    win_rate: WinRate | None = Field(default=None, description="A's, by the judge.")

    @classmethod
    def of(cls, a: str, b: str, chats: Sequence[Chat], turns: int = 1) -> Self:
        wins = WinRate.by_judge(chats)
        defects = _by_defects(a, b, chats)
        judge = _by_judge(a, b, wins)
        incomplete = _incomplete(chats, turns)
        winner = defects.winner or judge.winner
        if winner is None:
            verdict = TOO_CLOSE if wins else "No verdict"
            reason = f"{judge.text} {defects.text}".strip()
            return cls(verdict=verdict, reason=reason, incomplete=incomplete, win_rate=wins)

        loser = b if winner == a else a
        disagreement = None
        if judge.winner == loser:
            disagreement = (
                f"The defects and the judge disagree: the judge prefers {loser}, which has "
                "significantly more defective replies. Defects decide, but read the replies."
            )
        findings = (defects, judge) if defects.winner else (judge, defects)
        return cls(
            verdict=f"{winner} is better than {loser}",
            reason=" ".join(each.text for each in findings).strip(),
            winner=winner,
            decided_by="defects" if defects.winner else "judge",
            a_is_worse=winner == b,
            disagreement=disagreement,
            incomplete=incomplete,
            win_rate=wins,
        )


def ranked_head_to_head(
    standings: Sequence[Standing], winners: Mapping[frozenset[str], str | None]
) -> list[Standing]:
    """Rank = 1 + the number that beat it: by their decision, or by rating if they never met."""

    def beats(rival: Standing, each: Standing) -> bool:
        pair = frozenset((rival.name, each.name))
        if pair in winners:
            return winners[pair] == rival.name
        gap = rival.rating - each.rating
        return rival.group == each.group and gap > rival.ci_half_width + each.ci_half_width

    return [
        each.model_copy(update={"rank": 1 + sum(beats(rival, each) for rival in standings)})
        for each in standings
    ]


def sign_test(more: int, fewer: int) -> float:
    """The chance of at least `more` heads in `more + fewer` tosses of a fair coin."""
    tosses = more + fewer
    ways = 1  # to get no tails, then one, and so on
    total = 0
    for tails in range(fewer + 1):
        total += ways
        ways = ways * (tosses - tails) // (tails + 1)
    return total / (1 << tosses)


def _by_judge(a: str, b: str, wins: WinRate | None) -> _Finding:
    if wins is None:
        return _Finding(None, "No conversation has a verdict from a judge.")
    if wins.high < 0.5:
        return _Finding(b, f"By the judge, {b} won {wins.of_the_other}.")
    return _Finding(a if wins.low > 0.5 else None, f"By the judge, {a} won {wins}.")


def _by_defects(a: str, b: str, chats: Sequence[Chat]) -> _Finding:
    """A sign test on the conversations in which one side has more defective replies."""
    defects: dict[str, list[tuple[Defect, ...]]] = {a: [], b: []}
    worse_in: Counter[str] = Counter()
    for chat in chats:
        excess = 0
        for each in chat:
            if each.a.defects is not None and each.b.defects is not None:
                defects[a].append(each.a.defects)
                defects[b].append(each.b.defects)
                excess += bool(each.a.defects) - bool(each.b.defects)
        if excess:
            worse_in[a if excess > 0 else b] += 1
    if not defects[a]:
        return _Finding(None, "")

    total = len(defects[a])
    count = {name: sum(map(bool, found)) for name, found in defects.items()}
    for loser, winner in ((a, b), (b, a)):
        if sign_test(worse_in[loser], worse_in[winner]) < DEFECT_SIGNIFICANCE:
            return _Finding(
                winner,
                f"{loser} has significantly more defective replies: {count[loser]:,} of {total:,}, "
                f"against {count[winner]:,}. {_main_defects(defects[loser], defects[winner])}",
            )
    return _Finding(
        None,
        f"The defective replies do not differ significantly: {count[a]:,} of {total:,} for {a}, "
        f"and {count[b]:,} for {b}.",
    )


def _main_defects(worse: Sequence[Sequence[Defect]], better: Sequence[Sequence[Defect]]) -> str:
    """Name the defect with the largest excess, and any with at least half of that."""
    more, fewer = (Counter(each for found in side for each in found) for side in (worse, better))
    excess = (more - fewer).most_common()
    main = [defect for defect, count in excess if 2 * count >= excess[0][1]]
    listed = [f"{defect} ({more[defect]:,} against {fewer[defect]:,})" for defect in main]
    return f"Mainly {', '.join(listed)}." if listed else ""


def _incomplete(chats: Sequence[Chat], turns: int) -> str | None:
    """A failed request also costs its conversation all later turns."""
    rounds = [each for chat in chats for each in chat]
    never_reached = sum(max(0, turns - len(chat)) for chat in chats)
    total = len(rounds) + never_reached
    failed = never_reached + sum(each.failed for each in rounds)
    unjudged = never_reached + sum(each.score is None for each in rounds)
    if unjudged <= MAX_UNUSABLE * total:
        return None
    causes = {"a request failed": failed, "the judge gave no usable answer": unjudged - failed}
    listed = ", and ".join(f"for {count:,} {cause}" for cause, count in causes.items() if count)
    return f"{unjudged:,} of {total:,} pairs of replies have no verdict: {listed}."
