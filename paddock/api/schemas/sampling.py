"""The fields that chat and text completion requests share, in OpenAI's and other servers' names."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from domain.chat.param_names import ALIASES
from domain.chat.params import (
    BANNED,
    MAX_INPUT_TOKENS,
    MAX_OUTPUT_TOKENS,
    GenerationParams,
    StoppingWords,
    Whole,
)
from domain.errors import encodable
from domain.submission.endpoint import request_warnings
from domain.submission.submission import Submission
from domain.values import Name, Value
from paddock.api.schemas import foreign_fields
from services.serving.query import Query

MIN_INPUT_TOKENS = 256
MAX_REPORTED_FIELDS = 50

_FIELD_FOR_PARAM = {"stopping_words": "stop", "max_output_tokens": "max_tokens"}
# Other tools' names for these are related, but do not take the same values.
_ONLY_OUR_NAME = ("best_of", "logit_bias", "thinking", "max_thinking_tokens")
_ALIASES = {
    alias: _FIELD_FOR_PARAM.get(param, param)
    for alias, param in (ALIASES | _FIELD_FOR_PARAM).items()
    if param not in _ONLY_OUR_NAME
} | {"sampler_seed": "seed", "continue_": "continue_final_message"}


def _stop_list(stop: Any) -> Any:
    words = [stop] if isinstance(stop, str) else stop
    return [word for word in words if word != ""] if isinstance(words, list) else words


def _bias_mapping(bias: Any) -> Any:
    """llama.cpp takes `[token, bias]` pairs, where `false` bans the token."""
    if bias == "":
        return {}
    if isinstance(bias, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in bias):
        return {str(token): BANNED if value is False else value for token, value in bias}
    return bias


def _token_list(tokens: Any) -> Any:
    return tokens.replace(",", " ").split() if isinstance(tokens, str) else tokens


class StreamOptions(Value):
    include_usage: bool = False


class SamplingRequest(Value):
    """Omitted fields use the submission's values. Unknown fields are reported in `warnings`."""

    model_config = ConfigDict(extra="allow")

    model: Name = Field(default="", description="A submission's id. Optional if you have only one.")
    n: int | None = Field(default=None, ge=1, le=8)
    seed: int | None = Field(default=None, description="-1 is random.")
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: dict[str, Any] | None = Field(
        default=None, description="Only the type `text` is supported."
    )

    max_tokens: Whole | None = Field(default=None, description="0 or less is no limit.")
    max_completion_tokens: Whole | None = Field(default=None, description="Overrides `max_tokens`.")
    max_input_tokens: Whole | None = Field(default=None, description="0 or less is no limit.")
    stop: Annotated[StoppingWords | None, BeforeValidator(_stop_list, str | list[str] | None)] = (
        None
    )
    do_sample: bool | None = Field(default=None, description="False is greedy.")
    custom_token_bans: Annotated[list[int] | None, BeforeValidator(_token_list)] = None

    # `GenerationParams` checks the ranges of these.
    best_of: Whole | None = Field(default=None, description="For each choice. 1 streams live.")
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_sequence_breakers: list[str] | str | None = None
    dry_penalty_last_n: int | None = None
    xtc_threshold: float | None = None
    xtc_probability: float | None = None
    logit_bias: Annotated[dict[int, float] | None, BeforeValidator(_bias_mapping)] = None

    @model_validator(mode="before")
    @classmethod
    def _resolve_aliases(cls, data: Any) -> Any:
        """A field's own name wins. An alias that disagrees with it stays, and is reported."""
        if not isinstance(data, Mapping):
            return data
        fields = {name: value for name, value in data.items() if value is not None}
        for alias in [name for name in fields if name not in cls.model_fields]:
            name = _ALIASES.get(alias)
            if name in cls.model_fields and fields.get(name, fields[alias]) == fields[alias]:
                fields[name] = fields.pop(alias)
        return fields

    @field_validator("response_format")
    @classmethod
    def _only_text(cls, value: Any) -> Any:
        if value and value != {"type": "text"}:
            raise ValueError("is not supported")
        return value

    @model_validator(mode="after")
    def _refuse_what_we_lack(self) -> Self:
        extra = self.model_extra or {}
        problems = foreign_fields.refusals(extra, self.repetition_penalty, self.max_input_tokens)
        if problems:
            raise ValueError("; ".join(problems))
        return self

    @property
    def with_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @property
    def output_limit(self) -> int | None:
        """As the request gives it: 0 or less is no limit."""
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def overrides(self) -> dict[str, Any]:
        """The generation parameters that this request sets."""
        names = GenerationParams.model_fields.keys() & SamplingRequest.model_fields.keys()
        params = self.model_dump(include=names, exclude_none=True)
        for switch, prefix in (("dry_multiplier", "dry_"), ("xtc_probability", "xtc_")):
            if params.get(switch) == 0:  # Presets fill an unused sampler's fields with anything.
                params = {name: params[name] for name in params if not name.startswith(prefix)}
                params[switch] = 0
        if self.dry_sequence_breakers == "":
            params["dry_sequence_breakers"] = []
        if self.do_sample is False:
            params["temperature"] = 0
        if self.top_p == 0:
            params["top_p"] = 1e-6
        if self.output_limit is not None:
            params["max_output_tokens"] = _within(1, MAX_OUTPUT_TOKENS, self.output_limit)
        if self.max_input_tokens is not None:
            limit = _within(MIN_INPUT_TOKENS, MAX_INPUT_TOKENS, self.max_input_tokens)
            params["max_input_tokens"] = limit
        if self.stop:
            # Stopping words are templates, in which a doubled brace stands for one.
            escaped = (word.replace("{{", "{{{{").replace("}}", "}}}}") for word in self.stop)
            params["stopping_words"] = list(escaped)
        params.pop("logit_bias", None)  # An empty one leaves the submission's in place.
        if bias := (self.logit_bias or {}) | dict.fromkeys(self.custom_token_bans or (), BANNED):
            params["logit_bias"] = bias
        return params

    def seed_for(self, choice: int) -> int | None:
        return None if self.seed in (None, -1) else (self.seed + choice) % 2**63

    def warnings_for(self, submission: Submission, query: Query) -> list[str]:
        found = request_warnings(query.overrides) if submission.is_endpoint else []
        return [
            *found,
            *(each for params in query.params(submission) for each in self.warnings(params)),
        ]

    def warnings(self, params: GenerationParams) -> list[str]:
        """What a model that replies with `params` does differently than the request asks."""
        found = []
        if names := self._ignored_fields():
            listed = ", ".join(map(self._describe, names[:MAX_REPORTED_FIELDS]))
            if len(names) > MAX_REPORTED_FIELDS:
                listed += f" and {len(names) - MAX_REPORTED_FIELDS:,} more"
            found.append(f"These fields were ignored: {listed}.")
        for name, asked, used in (
            ("max_tokens", self.output_limit, params.max_output_tokens),
            ("max_input_tokens", self.max_input_tokens, params.max_input_tokens),
        ):
            if asked and asked > 0 and asked != used:
                found.append(f"{name} was changed to {used:,}, the limit for this model.")
        return found

    def _ignored_fields(self) -> list[str]:
        names = foreign_fields.ignored(self.model_extra or {})
        if self.max_tokens not in (None, self.output_limit):
            names.append("max_tokens")
        return names

    def _describe(self, name: str) -> str:
        fields = type(self).model_fields
        shown = encodable(name[:100])
        winner = "max_completion_tokens" if name == "max_tokens" else _ALIASES.get(name)
        if winner in fields:
            return f"{shown} (it disagrees with {winner})"
        close = difflib.get_close_matches(shown.lower(), fields, n=1, cutoff=0.85)
        return f"{shown} (did you mean {close[0]}?)" if close and name not in fields else shown


def _within(minimum: int, maximum: int, limit: int) -> int:
    return maximum if limit <= 0 else min(max(limit, minimum), maximum)
