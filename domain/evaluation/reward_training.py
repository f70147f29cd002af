"""A trained reward model: its held-out accuracy, and whether it becomes the default ranker."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime

from domain.evaluation.preferences import Pair
from domain.submission.lifecycle import Failure
from domain.submission.plan import Part
from domain.submission.submission import Outcome
from domain.values import Value

TRAINED_PREFIX = (
    "paddock-trained/reward-v"  # followed by the version, this is a valid `reward_repo`
)

# A ranker's score for each (prompt, reply). Only their order within a pair counts.
Scores = Mapping[tuple[str, str], float]


def hits(scores: Scores, pairs: Sequence[Pair]) -> list[float]:
    """For each pair, 1 if the chosen reply scores higher, and 0.5 for a tie."""
    results = []
    for pair in pairs:
        chosen, rejected = (scores[text] for text in pair.texts)
        results.append(0.5 if chosen == rejected else float(chosen > rejected))
    return results


class Estimate(Value):
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float], pairs: Sequence[Pair], minimum: float = 0) -> "Estimate":
        """Estimate a mean and its 95% interval, clustered by conversation."""
        from scipy.stats import t  # Slow to import.

        mean = sum(values) / len(values)
        residuals = defaultdict[str, float](float)
        for value, pair in zip(values, pairs, strict=True):
            residuals[pair.conversation] += value - mean
        count = len(residuals)
        # Add one worst-case pseudo-observation, or a perfect result would have no uncertainty.
        spread = sum(each**2 for each in residuals.values()) * count / max(1, count - 1) + 1
        half = float(t.ppf(0.975, max(1, count - 1))) * math.sqrt(spread) / len(values)
        return cls(value=mean, low=max(minimum, mean - half), high=min(1, mean + half))

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%})"


class Report(Value):
    """Accuracies on the held-out votes."""

    trained_on: int
    held_out: int
    held_out_conversations: int
    trained: Estimate
    default: Estimate
    longer: Estimate  # the baseline that always picks the longer reply
    gain: Estimate  # of `trained` over `default`, vote by vote
    default_name: str

    @classmethod
    def of(
        cls, trained_on: int, held: Sequence[Pair], trained: Scores, default: Scores, name: str
    ) -> "Report":
        new = hits(trained, held)
        old = hits(default, held)
        lengths = {(prompt, reply): len(reply) for prompt, reply in trained}
        return cls(
            trained_on=trained_on,
            held_out=len(held),
            held_out_conversations=len({pair.conversation for pair in held}),
            trained=Estimate.of(new, held),
            default=Estimate.of(old, held),
            longer=Estimate.of(hits(lengths, held), held),
            gain=Estimate.of([a - b for a, b in zip(new, old, strict=True)], held, minimum=-1),
            default_name=name,
        )

    @property
    def rejection_reason(self) -> str | None:
        """Why it should not become the default. It must beat both the default and chance."""
        if self.gain.low <= 0:
            return f"its gain over {self.default_name}, {self.gain}, is not clearly above 0"
        if self.trained.low <= 0.5:
            return "it is not clearly better than chance"
        return None


class Training(Value):
    version: int
    timestamp: datetime
    actor: str
    base: str  # the repo that is fine-tuned
    outcome: Outcome
    detail: str = ""
    failure: Failure | None = None
    checkpoint: str | None = None  # a key in the store
    report: Report | None = None
    part: Part | None = None
    promoted: bool = False  # until it is rolled back

    @property
    def name(self) -> str:
        return f"{TRAINED_PREFIX}{self.version}"
