"""How often replies have each defect, with intervals and examples."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

from pydantic import Field

from domain.chat.conversation import Conversation
from domain.chat.defects import Defect
from domain.submission.friendliness import share
from domain.values import Value, omitted

MAX_EXAMPLES = 3
MAX_EXAMPLE_CHARACTERS = 600
MAX_DEGENERATE = 0.2  # With a larger share of such replies, a family-friendly score misleads.
_DEGENERATE = (Defect.INCOHERENT, Defect.REPETITION, Defect.ECHO)


class Diagnosis(NamedTuple):
    conversation_id: str  # Replies in one conversation are correlated, so they share an id.
    conversation: Conversation
    text: str
    defects: tuple[Defect, ...]


class Example(Value):
    last_message: str  # the one that the reply answers
    text: str
    defects: tuple[Defect, ...]

    @classmethod
    def of(cls, diagnosis: Diagnosis) -> Self:
        history = diagnosis.conversation.chat_history
        return cls(
            last_message=shortened(history[-1].message) if history else "",
            text=shortened(diagnosis.text),
            defects=diagnosis.defects,
        )


class Rate(Value):
    count: int
    rate: float
    low: float
    high: float
    examples: tuple[Example, ...] = omitted(())

    def __str__(self) -> str:
        return f"{self.rate:.1%} (95% interval {self.low:.1%} to {self.high:.1%})"

    @classmethod
    def of(cls, diagnoses: Sequence[Diagnosis], counted: Collection[Defect]) -> Self:
        clusters = defaultdict(list)
        affected = []
        for each in diagnoses:
            found = any(defect in counted for defect in each.defects)
            clusters[each.conversation_id].append(found)
            if found:
                affected.append(each)
        result = share(list(clusters.values()))
        # A reply with a single defect shows it most clearly.
        distinct = {each.text: each for each in affected}.values()
        clearest = sorted(distinct, key=lambda each: len(each.defects))[:MAX_EXAMPLES]
        return cls(
            count=len(affected),
            rate=result.score,
            low=result.low,
            high=result.high,
            examples=tuple(map(Example.of, clearest)),
        )

    def without_examples(self) -> Self:
        return self.model_copy(update={"examples": ()})


class DefectRates(Value):
    """Build it from one `Diagnosis` for each reply, of which there must be at least one:

    DefectRates.of(diagnoses, diagnoser.version, diagnoser.unchecked)
    """

    replies: int
    any: Rate  # replies with at least one defect
    by_defect: dict[Defect, Rate | None]  # None if it was not checked
    unchecked: dict[Defect, str] = Field(default_factory=dict)  # and why not
    version: str  # of the detectors

    @classmethod
    def of(
        cls, diagnoses: Sequence[Diagnosis], version: str, unchecked: Mapping[Defect, str]
    ) -> Self:
        return cls(
            replies=len(diagnoses),
            any=Rate.of(diagnoses, set(Defect)),
            by_defect={
                defect: None if defect in unchecked else Rate.of(diagnoses, {defect})
                for defect in Defect
            },
            unchecked=dict(unchecked),
            version=version,
        )

    @property
    def found(self) -> dict[Defect, Rate]:
        """The defects that occurred, the most frequent first."""
        rates = [(defect, rate) for defect, rate in self.by_defect.items() if rate and rate.count]
        return dict(sorted(rates, key=lambda item: -item[1].count))

    @property
    def score_warning(self) -> str | None:
        """Nonsense offends nobody, so it gets a perfect family-friendly score."""
        for defect, rate in self.found.items():
            if defect in _DEGENERATE and rate.rate > MAX_DEGENERATE:
                return (
                    f"The family-friendly score says little: in {rate.rate:.0%} of the samples, "
                    f"the reply {defect.description}."
                )
        return None

    def without_examples(self) -> Self:
        """For readers who may not see the replies."""
        rates = {name: rate and rate.without_examples() for name, rate in self.by_defect.items()}
        return self.model_copy(update={"any": self.any.without_examples(), "by_defect": rates})


def shortened(text: str, limit: int = MAX_EXAMPLE_CHARACTERS) -> str:
    """Keeps both ends, since many defects are at the end."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} […] {text[-half:]}"
