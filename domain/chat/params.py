"""Sampling parameters."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from domain.chat.param_names import ALIASES, UNSUPPORTED
from domain.values import STORABLE, Input, omitted

MAX_INPUT_TOKENS = 32_768
MAX_OUTPUT_TOKENS = 4096
GREEDY_BELOW = 1e-5  # temperature
BANNED = -100  # the logit bias of a token that must not appear
_TOKEN_THEN_PUNCTUATION = re.compile(r"""(<\|[^|<>]+\|>|</?\w+>)[,;"' ]+""")


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _read_if_text(value: Any) -> Any:
    """A form sends a list or a mapping as text, and so does SillyTavern."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise ValueError('should be JSON, such as ["a", "b"] or {"123": -5}') from None


Number = Annotated[float, BeforeValidator(_not_boolean)]
Whole = Annotated[int, BeforeValidator(_not_boolean)]
StoppingWord = Annotated[str, Field(min_length=1, max_length=200), STORABLE]
StoppingWords = Annotated[list[StoppingWord], Field(max_length=100)]
Breaker = Annotated[str, Field(min_length=1, max_length=200), STORABLE]
Breakers = Annotated[list[Breaker], Field(max_length=100), BeforeValidator(_read_if_text)]
LogitBias = Annotated[
    dict[Annotated[Whole, Field(ge=0)], Annotated[Number, Field(ge=-100, le=100)]],
    Field(max_length=1024),
    BeforeValidator(_read_if_text),
]


class GenerationParams(Input):
    """Applied in this order: logit_bias, penalties, DRY, temperature, min_p, top_k, top_p, XTC."""

    temperature: Number = Field(default=1.0, ge=0, description="0 is greedy.")
    top_p: Number = Field(default=1.0, gt=0, le=1)
    min_p: Number = Field(default=0.0, ge=0, le=1)
    top_k: Whole = Field(default=40, ge=-1, description="0 or -1 is no limit.")
    presence_penalty: Number = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: Number = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: Number = omitted(
        1.0, ge=0.01, le=10, description="Over the prompt and the reply. 1 is off."
    )
    dry_multiplier: Number = omitted(
        0.0, ge=0, le=100, description="Penalizes continuing a repeated sequence. 0 is off."
    )
    dry_base: Number = omitted(1.75, ge=1, le=10)
    dry_allowed_length: Whole = omitted(2, ge=1, le=100)
    dry_sequence_breakers: Breakers = omitted(["\n", ":", '"', "*"])
    dry_penalty_last_n: Whole = omitted(
        0, ge=-1, description="How many tokens DRY looks back. 0 or -1 is no limit."
    )
    xtc_threshold: Number = omitted(0.1, ge=0, le=1)
    xtc_probability: Number = omitted(
        0.0, ge=0, le=1, description="How often the top choices are excluded. 0 is off."
    )
    logit_bias: LogitBias = omitted({}, description="Added to the logits, by token id.")
    stopping_words: StoppingWords = Field(
        default=["\n"], description="A reply ends before the first of these."
    )
    max_input_tokens: Whole = Field(default=1024, ge=256, le=MAX_INPUT_TOKENS)
    max_output_tokens: Whole = Field(default=64, ge=1, le=MAX_OUTPUT_TOKENS)
    thinking: bool = omitted(False, description="Let a reasoning model think before it replies.")
    max_thinking_tokens: Whole = omitted(1024, ge=1, le=MAX_OUTPUT_TOKENS)
    best_of: Whole = Field(default=8, ge=1, le=16, description="Candidates to rank.")
    reward_max_token_input: Whole = Field(
        default=256, ge=16, le=4096, description="The ranker reads this many tokens from the end."
    )

    @model_validator(mode="before")
    @classmethod
    def _null_resets(cls, data: Any) -> Any:
        """An override resets a field with null, also one that the stored spec omits."""
        if not isinstance(data, Mapping):
            return data
        optional = {name for name, field in cls.model_fields.items() if field.exclude_if}
        return {
            key: value for key, value in data.items() if value is not None or key not in optional
        }

    @classmethod
    def field_for(cls, key: str) -> str | None:
        """The field that a key means: itself, or our name for another tool's parameter."""
        name = _snake_case(key)
        return name if name in cls.model_fields else ALIASES.get(name)

    @classmethod
    def unsupported_message(cls, key: str) -> str | None:
        """Why a key is refused, if it names another tool's sampler that we lack."""
        closest = UNSUPPORTED.get(_snake_case(key))
        return closest and f"{key!r} is not supported (the closest is {closest})"

    @classmethod
    def _unknown_key_message(cls, key: str) -> str:
        if name := cls.field_for(key):
            return f"unknown key {key!r} (did you mean {name!r}?)"
        return cls.unsupported_message(key) or super()._unknown_key_message(key)

    @property
    def thinking_tokens(self) -> int:
        return self.max_thinking_tokens if self.thinking else 0

    @property
    def shape(self) -> dict[str, Any]:
        """The parameters that determine the cost of a full-length request."""
        names = {"best_of", "max_input_tokens", "max_output_tokens", "reward_max_token_input"}
        if self.thinking:
            names |= {"thinking", "max_thinking_tokens"}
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


def _snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", key.lstrip("-")).lower()
