"""What a review found. `tally.py` computes it."""

from pydantic import computed_field

from domain.evaluation.decision import WinRate
from domain.review.review import Choice, Review
from domain.values import Value, counted

MIN_CONVERSATIONS = 10  # for an agreement or a verdict


class Estimate(Value):
    """A statistic, with its 95% interval."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


class Agreement(Value):
    """How often two votes on one pair are the same. `missing` says why a figure is null."""

    pairs: int
    conversations: int
    raw: Estimate | None = None
    without_ties: Estimate | None = None  # among the cases in which both chose a side
    chance_corrected: Estimate | None = None  # Krippendorff's alpha, or with a judge Cohen's kappa
    missing: dict[str, str]

    def describe(self, figure: str) -> str:
        estimate: Estimate | None = getattr(self, figure)
        if estimate is None:
            return f"none ({self.missing[figure]})"
        return format(estimate, ".2f" if figure == "chance_corrected" else ".0%")


class Results(Review):
    pairs: int  # that people can vote on
    finished_pairs: int  # with the target number of votes
    voters: int
    votes: dict[Choice, int]
    win_rate: WinRate | None  # a's, by people
    judge_win_rate: WinRate | None  # a's by the judge, on the pairs that have votes
    between_people: Agreement
    with_judge: Agreement

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> str:
        if self.win_rate is None:
            return "No votes yet"
        if self.win_rate.conversations < MIN_CONVERSATIONS:
            return "Too few votes to call"
        if self.win_rate.low > 0.5:
            return f"People prefer {self.a} to {self.b}"
        if self.win_rate.high < 0.5:
            return f"People prefer {self.b} to {self.a}"
        return "Too close to call"

    @property
    def progress(self) -> str:
        return (
            f"{counted(sum(self.votes.values()), 'vote')} from {counted(self.voters, 'voter')}. "
            f"Pairs with {counted(self.votes_per_pair, 'vote')}: "
            f"{self.finished_pairs:,} of {self.pairs:,}."
        )

    @property
    def left_out(self) -> str | None:
        counts = {"identical replies": self.identical_pairs, "a failed side": self.failed_pairs}
        parts = [f"{counted(count, 'pair')} with {why}" for why, count in counts.items() if count]
        return f"Not shown, and not counted: {' and '.join(parts)}." if parts else None
