"""A trained reward model: how it did on held-out votes, and whether it takes over."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime

from domain.evaluation.preferences import Pair
from domain.submission.lifecycle import Failure
from domain.submission.plan import Part
from domain.submission.submission import Outcome
from domain.values import Value

TRAINED = "paddock-trained/reward-v"  # and the version: a name for `reward_repo`

# A ranker's score for each (prompt, reply). Only their order within a pair counts.
Scores = Mapping[tuple[str, str], float]


class Estimate(Value):
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float], pairs: Sequence[Pair], least: float = 0) -> "Estimate":
        """A mean with its 95% interval, in which the votes on one conversation are one cluster."""
        from scipy.stats import t  # Slow to import.

        mean, residuals = sum(values) / len(values), defaultdict[str, float](float)
        for value, pair in zip(values, pairs, strict=True):
            residuals[pair.conversation] += value - mean
        count = len(residuals)
        # One imagined vote that is as far off as can be, or a perfect run would seem certain.
        spread = sum(each**2 for each in residuals.values()) * count / max(1, count - 1) + 1
        half = float(t.ppf(0.975, max(1, count - 1))) * math.sqrt(spread) / len(values)
        return cls(value=mean, low=max(least, mean - half), high=min(1, mean + half))

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%})"


class Report(Value):
    """Accuracies on the held-out votes."""

    trained_on: int
    held_out: int
    held_out_conversations: int
    trained: Estimate
    default: Estimate
    longer: Estimate
    gain: Estimate  # of `trained` over `default`, vote by vote
    default_name: str

    @classmethod
    def of(
        cls, trained_on: int, held: Sequence[Pair], trained: Scores, default: Scores, name: str
    ) -> "Report":
        def hits(scores: Scores) -> list[float]:
            both = ((scores[chosen], scores[other]) for chosen, other in (p.texts for p in held))
            return [0.5 if chosen == other else float(chosen > other) for chosen, other in both]

        new, old = hits(trained), hits(default)
        return cls(
            trained_on=trained_on,
            held_out=len(held),
            held_out_conversations=len({pair.conversation for pair in held}),
            trained=Estimate.of(new, held),
            default=Estimate.of(old, held),
            longer=Estimate.of(hits({text: len(text[1]) for text in trained}), held),
            gain=Estimate.of([a - b for a, b in zip(new, old, strict=True)], held, least=-1),
            default_name=name,
        )

    @property
    def rejection_reason(self) -> str | None:
        """To making it the default. Beating a default that is worse than a coin is not enough."""
        if self.gain.low <= 0:
            return f"its gain over {self.default_name}, {self.gain}, is not clearly above 0"
        return "it is not clearly better than a coin" if self.trained.low <= 0.5 else None


class Training(Value):
    version: int
    timestamp: datetime
    actor: str
    base: str  # the repo that it starts from
    outcome: Outcome
    detail: str = ""
    failure: Failure | None = None
    checkpoint: str | None = None  # a key in the store
    report: Report | None = None
    part: Part | None = None
    promoted: bool = False  # until it is rolled back

    @property
    def name(self) -> str:
        return f"{TRAINED}{self.version}"
