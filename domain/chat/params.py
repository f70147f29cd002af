"""Sampling parameters."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from domain.values import STORABLE, Input, omitted

MAX_OUTPUT_TOKENS = 512
_TOKEN_THEN_PUNCTUATION = re.compile(r"""(<\|[^|<>]+\|>|</?\w+>)[,;"' ]+""")


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


Number = Annotated[float, BeforeValidator(_not_boolean)]
Whole = Annotated[int, BeforeValidator(_not_boolean)]
StoppingWord = Annotated[str, Field(min_length=1, max_length=200), STORABLE]
StoppingWords = Annotated[list[StoppingWord], Field(max_length=100)]


class GenerationParams(Input):
    """Applied in this order: penalties, temperature, min_p, top_k, top_p."""

    temperature: Number = Field(default=1.0, ge=0, description="0 is greedy.")
    top_p: Number = Field(default=1.0, gt=0, le=1)
    min_p: Number = Field(default=0.0, ge=0, le=1)
    top_k: Whole = Field(default=40, ge=1)
    presence_penalty: Number = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: Number = Field(default=0.0, ge=-2, le=2)
    stopping_words: StoppingWords = Field(
        default=["\n"], description="A reply ends before the first of these."
    )
    max_input_tokens: Whole = Field(default=1024, ge=256, le=4096)
    max_output_tokens: Whole = Field(default=64, ge=1, le=MAX_OUTPUT_TOKENS)
    thinking: bool = omitted(False, description="Let a reasoning model think before it replies.")
    max_thinking_tokens: Whole = omitted(1024, ge=1, le=4096)
    best_of: Whole = Field(default=8, ge=1, le=16, description="Candidates to rank.")
    reward_max_token_input: Whole = Field(
        default=256, ge=16, le=4096, description="The ranker reads this many tokens from the end."
    )

    @classmethod
    def _unknown_key_message(cls, key: str) -> str:
        if key == "repetition_penalty":
            return "repetition_penalty is not supported (use frequency_penalty)"
        return super()._unknown_key_message(key)

    @property
    def shape(self) -> dict[str, Any]:
        """The parameters that determine the cost of a full-length request."""
        names = {"best_of", "max_input_tokens", "max_output_tokens", "reward_max_token_input"}
        return self.model_dump(include=names)

    def warnings(self) -> list[str]:
        """Warn about stopping words that are valid but probably typos."""
        found = []
        for word in self.stopping_words:
            if match := _TOKEN_THEN_PUNCTUATION.fullmatch(word):
                meant = match[1]
            elif "\\n" in word:
                meant = word.replace("\\n", "\n")
            else:
                continue
            found.append(
                f"The stopping word {word!r} is unlikely to match. Did you mean {meant!r}?"
            )
        return found
