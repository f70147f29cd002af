"""The spec of an endpoint: a model that another server runs, behind OpenAI's chat API."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, field_serializer, model_validator

from domain.chat.params import GenerationParams, Number, Whole
from domain.deployment.endpoint_address import Address, ApiKey, Url
from domain.deployment.resources import ReplicaPlan
from domain.submission.spec import IGNORED_KEYS, Evaluations, Line, Spec
from domain.values import Input, Value

_OPENAI_SAMPLERS = {"temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias"}
_SENT_OTHERWISE = {"stopping_words", "max_output_tokens", "thinking", "max_thinking_tokens"}
_NOT_SENT = {
    "best_of": "an endpoint gives one reply, which is not ranked",
    "reward_max_token_input": "an endpoint's reply is not ranked",
    "max_input_tokens": "Paddock lacks an endpoint's tokenizer, and sends whole conversations",
}
_SET_BY_PADDOCK = ("model", "messages", "n", "stream", "stream_options", "seed")
_SECRET_NAME = re.compile(r"api.?key|authorization|password|secret", re.IGNORECASE)


def given(params: GenerationParams) -> dict[str, Any]:
    """The parameters that were set. For the others, an endpoint's own defaults apply."""
    return {name: value for name, value in params if name in params.model_fields_set}


def unsendable(params: Mapping[str, Any]) -> dict[str, str]:
    """Those of these parameters that an endpoint cannot get, each with the reason."""
    asked = (name for name, value in params.items() if (name, value) != ("best_of", 1))
    return {name: _NOT_SENT[name] for name in asked if name in _NOT_SENT}


def request_warnings(params: Mapping[str, Any]) -> list[str]:
    """Which of these parameters an endpoint does not get, or may not apply."""
    found = [f"{name} was ignored: {reason}." for name, reason in unsendable(params).items()]
    known = _OPENAI_SAMPLERS | _SENT_OTHERWISE | _NOT_SENT.keys()
    if others := [name for name in params if name not in known]:
        found.append(
            f"Not in OpenAI's API: {', '.join(others)}. They are sent, but some servers, "
            "such as Ollama, ignore them without an error."
        )
    return found


def sampling_fields(params: GenerationParams) -> dict[str, Any]:
    """The fields of a request's body for these parameters, except for the stopping words."""
    skipped = _SENT_OTHERWISE | _NOT_SENT.keys()
    fields = {name: value for name, value in given(params).items() if name not in skipped}
    if "repetition_penalty" in fields:  # vLLM's name
        fields["repeat_penalty"] = params.repetition_penalty  # llama.cpp's
    if fields.get("dry_penalty_last_n") == 0:  # To llama.cpp, 0 is off.
        fields["dry_penalty_last_n"] = -1
    # Always sent, because the arena compares replies of equal length.
    return fields | {"max_tokens": params.max_output_tokens + params.thinking_tokens}


def _not_blank(name: str) -> str:
    if not name:
        raise ValueError("should not be blank")
    return name


def _sendable(params: GenerationParams) -> GenerationParams:
    for name, reason in unsendable(given(params)).items():
        raise ValueError(f"leave out {name}: {reason}")
    return params


def _only_extras(body: dict[str, JsonValue]) -> dict[str, JsonValue]:
    try:
        json.dumps(body, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        raise ValueError("contains a number or a character that JSON cannot carry") from None
    for name in body:
        if name in _SET_BY_PADDOCK:
            raise ValueError(f"leave out {name}, which Paddock sets")
        if GenerationParams.field_for(name) == "max_output_tokens":
            raise ValueError(f"instead of {name}, set generation_params.max_output_tokens")
        if _SECRET_NAME.search(name):
            raise ValueError("is stored in clear, so it must hold no secret: use api_key")
    return body


class Price(Input):
    """For a million tokens."""

    input: Number = Field(ge=0)
    output: Number = Field(ge=0)

    def __str__(self) -> str:
        return f"{self.input:g} for a million input tokens, {self.output:g} for a million output"


class EndpointSpec(Input):
    """An OpenAI-compatible server, and the name of a model on it."""

    submission_type: Literal["endpoint"] = "endpoint"
    url: Url = Field(repr=False, description="Its base URL, which usually ends in /v1.")
    model: Annotated[Line, AfterValidator(_not_blank)] = Field(
        description="The server's name for the model."
    )
    model_name: Line | None = Field(default=None, description="The name to show.")
    api_key: ApiKey = Field(default=None, exclude=True)
    generation_params: Annotated[GenerationParams, AfterValidator(_sendable)] = Field(
        default=GenerationParams(), description="Only those that are given are sent."
    )
    extra_body: Annotated[dict[Line, JsonValue], AfterValidator(_only_extras)] = Field(
        default={}, description="Further fields for each request, such as reasoning_effort."
    )
    concurrency: Whole = Field(default=4, ge=1, le=64, description="Requests at a time.")
    timeout: Number = Field(default=120, gt=0, le=600, description="Seconds for one request.")
    price: Price | None = None
    evaluations: Evaluations = ("score",)

    @model_validator(mode="before")
    @classmethod
    def _drop_blank_fields(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        blank = {key for key in cls.model_fields if data.get(key) in (None, "")}
        return {key: data[key] for key in data if key not in blank and key not in IGNORED_KEYS}

    @model_validator(mode="after")
    def _one_login(self) -> Self:
        if self.api_key and self.address.has_login:
            raise ValueError("give either api_key or a login in the URL, not both")
        return self

    @model_validator(mode="after")
    def _nothing_set_twice(self) -> Self:
        sent = set(sampling_fields(self.generation_params))
        if given(self.generation_params).get("stopping_words"):
            sent.add("stop")
        if twice := sorted(sent & self.extra_body.keys()):
            raise ValueError(f"extra_body: leave out {twice[0]}, which generation_params sets")
        return self

    @classmethod
    def _unknown_key_message(cls, key: str) -> str:
        if key in GenerationParams.model_fields:
            return f"{key!r} belongs inside generation_params"
        if key in Spec.model_fields:
            return f"{key!r} does not apply to an endpoint"
        return super()._unknown_key_message(key)

    @field_serializer("url")
    def _masked_url(self, _: str) -> str:
        return self.address.masked

    @field_serializer("generation_params")
    def _given_params(self, params: GenerationParams) -> dict[str, Any]:
        return given(params)

    @property
    def address(self) -> Address:
        """Whole only in a spec that was just submitted. The ledger stores it apart, encrypted."""
        return Address(url=self.url, api_key=self.api_key)

    def params_with(self, overrides: Mapping[str, Any]) -> GenerationParams:
        """The parameters of one request. Its stopping words are added to the spec's."""
        own = given(self.generation_params)
        fields = own | dict(overrides)
        if "stopping_words" in overrides:
            fields["stopping_words"] = own.get("stopping_words", []) + overrides["stopping_words"]
        return GenerationParams.parse(fields)

    def with_overrides(self, overrides: Mapping[str, Any]) -> "EndpointSpec":
        """This spec with some fields changed. Parameters merge key by key; null resets a field."""
        fields = self.model_dump() | dict(overrides)
        if isinstance(changes := overrides.get("generation_params"), Mapping):
            merged = given(self.generation_params) | dict(changes)
            fields["generation_params"] = {k: v for k, v in merged.items() if v is not None}
        return EndpointSpec.parse(fields)

    def warnings(self) -> list[str]:
        params = self.generation_params
        found = params.warnings() + request_warnings(given(params))
        if given(params).get("thinking") is False:
            found.append("thinking: false is not sent. Put the server's own switch in extra_body.")
        return found


class EndpointPlan(Value):
    """There is nothing to inspect, build or start."""

    @property
    def replicas(self) -> list[ReplicaPlan]:
        return []
