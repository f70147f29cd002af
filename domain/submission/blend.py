"""Specs for blends, which combine several submissions into one."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from domain.chat.formatter import Formatter
from domain.chat.params import Whole
from domain.submission.spec import (
    EVALUATIONS,
    IGNORED_KEYS,
    Evaluations,
    FormatterChoice,
    HubToken,
    Line,
    RankerName,
    formatter_warnings,
)
from domain.values import Input, omitted


class BlendSpec(Input):
    """Each turn, one member is picked at random to reply."""

    submission_type: Literal["blend"] = "blend"
    submissions: tuple[Line, ...] = Field(min_length=2, max_length=8)
    model_name: Line | None = Field(default=None, description="The name to show.")
    evaluations: Evaluations = omitted(EVALUATIONS)

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if key not in IGNORED_KEYS}

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        duplicates = [name for name in self.submissions if self.submissions.count(name) > 1]
        if duplicates:
            raise ValueError(f"submissions: {duplicates[0]} is listed twice")
        return self

    @property
    def asked(self) -> int:
        return 1

    def warnings(self) -> list[str]:
        return []


class RewardBlendSpec(BlendSpec):
    """Several members reply, and a ranker picks the best reply."""

    submission_type: Literal["reward_blend"] = "reward_blend"  # type: ignore[assignment]
    num_samples: Whole | None = Field(
        default=None, ge=2, description="How many members reply. Default: all."
    )
    reward_repo: RankerName | None = Field(
        default=None, description="Default: the first member's ranker."
    )
    reward_formatter: FormatterChoice = Formatter()
    hf_auth_token: HubToken = Field(default=None, exclude=True)

    @model_validator(mode="after")
    def _enough_members(self) -> Self:
        if self.asked > len(self.submissions):
            raise ValueError(f"num_samples: there are only {len(self.submissions)} members")
        return self

    @property
    def asked(self) -> int:
        return self.num_samples or len(self.submissions)

    def warnings(self) -> list[str]:
        return formatter_warnings("reward_formatter", self.reward_formatter)
