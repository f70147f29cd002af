"""What a developer submits to make one submission of others."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from domain.chat.formatter import Formatter
from domain.chat.params import Whole
from domain.submission.spec import IGNORED, FormatterChoice, HubToken, Line, Repo
from domain.values import Input


class BlendSpec(Input):
    """A member, picked at random each turn, replies."""

    submission_type: Literal["blend"] = "blend"
    submissions: tuple[Line, ...] = Field(min_length=2, max_length=8)
    model_name: Line | None = Field(default=None, description="The name to show.")

    @model_validator(mode="before")
    @classmethod
    def _as_clients_send_it(cls, data: Any) -> Any:
        return (
            {k: v for k, v in data.items() if k not in IGNORED} if isinstance(data, dict) else data
        )

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if repeated := [name for name in self.submissions if self.submissions.count(name) > 1]:
            raise ValueError(f"submissions: {repeated[0]} stands twice")
        return self

    @property
    def asked(self) -> int:
        return 1


class RewardBlendSpec(BlendSpec):
    """Several members reply, and a ranker chooses."""

    submission_type: Literal["reward_blend"] = "reward_blend"  # type: ignore[assignment]
    num_samples: Whole | None = Field(default=None, ge=2, description="Members to ask; or all.")
    reward_repo: Repo | None = Field(default=None, description="Else the first member's ranker.")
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
