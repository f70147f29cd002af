"""Base classes for immutable data models, and readable validation errors."""

import difflib
import unicodedata
from collections.abc import Iterable, Mapping
from datetime import datetime
from itertools import islice
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    model_validator,
)

from domain.errors import InvalidInput

MAX_PROBLEMS = 20  # reported in one error message


class Value(BaseModel):
    # A field's alias is its key in JSON and in the ledger, which a rename must not change.
    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )


class Input(Value):
    """User input. An unknown key is rejected, and the error suggests the closest valid one."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            unknown = (str(key)[:100] for key in data if key not in cls.model_fields)
            problems = [cls._unknown_key_message(key) for key in islice(unknown, MAX_PROBLEMS)]
            if problems:
                raise ValueError("; ".join(problems))
        return data

    @classmethod
    def _unknown_key_message(cls, key: str) -> str:
        return f"unknown key {key!r} ({suggest(key, cls.model_fields)})"

    @classmethod
    def parse(cls, data: object) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise invalid(error.errors()) from None

    @classmethod
    def parse_json(cls, text: str) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            raise invalid(error.errors()) from None


def _storable(text: str) -> str:
    if "\0" in text:
        raise ValueError("contains a NUL character")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("is not valid Unicode") from None
    return text


STORABLE = AfterValidator(_storable)
Text = Annotated[str, STORABLE]
Name = Annotated[str, Field(max_length=200), STORABLE]


# Old clients cannot parse the "Z" suffix, so write "+00:00".
Timestamp = Annotated[datetime, PlainSerializer(datetime.isoformat, str, when_used="json")]


def omitted(default: Any, **options: Any) -> Any:
    """A field that JSON omits at its default, so that stored data and content keys stay valid."""
    return Field(default=default, exclude_if=lambda value: value == default, **options)


def suggest(name: str, valid: Iterable[str]) -> str:
    names = list(valid)
    if invisible := invisible_character(name):
        return f"it contains {invisible}"
    if name.strip() in names:
        return "it has a space at its start or end"
    if close := difflib.get_close_matches(name.lower(), names, n=1):
        return f"did you mean {close[0]!r}?"
    return f"valid: {', '.join(names)}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def invisible_character(text: str) -> str | None:
    """Name the first character that looks like a plain space, or like nothing."""
    for character in text:
        if character != " " and unicodedata.category(character) in ("Zs", "Zl", "Zp", "Cf", "Cc"):
            name = unicodedata.name(character, "control character").lower()
            return f"an invisible {name}, U+{ord(character):04X}"
    return None


def invalid(problems: Iterable[Mapping[str, Any]]) -> InvalidInput:
    """Merge pydantic's errors into one that names each field. Omits values: they may be secret."""
    sentences = []
    for problem in islice(problems, MAX_PROBLEMS):
        field = ".".join(str(part) for part in problem["loc"] if _names_a_field(part))
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "json_invalid":
            field = ""
            message = f"The body is not JSON: {problem['ctx']['error']}"
        elif tuple(problem["loc"]) == ("body",) and problem["type"] != "value_error":
            message = "The body should be a JSON object, sent as application/json"
        sentences.append(f"{field}: {message}" if field else message)
    return InvalidInput("; ".join(dict.fromkeys(sentences)) + ".")


def _names_a_field(part: str | int) -> bool:
    """Pydantic's error paths also include union members, which we tag as `[name]`."""
    return part != "body" and not str(part).endswith("]")
