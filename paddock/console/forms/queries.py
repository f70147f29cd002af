"""Reads a page's query parameters. One that is invalid is left out, and the page says so."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, get_args

from fastapi import Depends, Request

from domain.errors import InvalidInput
from domain.submission.leaderboard import MAX_SEARCH_CHARACTERS, Filters, Sort
from domain.submission.lifecycle import Status
from paddock.api.routes.preferences import Format

MAX_QUOTED_CHARACTERS = 40
_FILTERS = ("search", "developer_uid", "size", "status", "sort", "reverse")


def _one_of(values: Iterable[str]) -> str:
    *most, last = values
    return f"{', '.join(most)} or {last}"


_EXPECTED = {
    "page": "a whole number, from 1 to 999,999",
    "search": f"plain text of up to {MAX_SEARCH_CHARACTERS} characters",
    "developer_uid": "a developer's name",
    "size": "a size such as 135M, or a range such as 7B-13B or -1B",
    "status": _one_of(Status),
    "sort": _one_of(get_args(Sort)),
    "reverse": "true or false",
    "format": _one_of(get_args(Format)),
}


def notices(request: Request) -> list[str]:
    """The messages to show at the top of this request's page."""
    found: list[str] = request.scope.setdefault("paddock.notices", [])
    return found


def quoted(request: Request, name: str) -> str:
    value = request.query_params[name]
    ellipsis = "…" if len(value) > MAX_QUOTED_CHARACTERS else ""
    return f"“{value[:MAX_QUOTED_CHARACTERS]}{ellipsis}”"


def not_understood(request: Request, name: str) -> str:
    label = name.removesuffix("_uid")
    if name not in request.query_params:
        return f"This address needs a value for {label}."
    advice = f": it should be {_EXPECTED[name]}" if name in _EXPECTED else ""
    return f"The {label} {quoted(request, name)} cannot be used{advice}."


def invalid_parameters(problems: Iterable[Mapping[str, Any]]) -> list[str]:
    """The query parameters among the fields that FastAPI has rejected."""
    places = (problem["loc"] for problem in problems)
    return list(dict.fromkeys(place[1] for place in places if place[0] == "query" and place[1:]))


def _page_number(request: Request, page: str = "") -> int:
    if page.isdecimal() and len(page) <= 6 and int(page) > 0:
        return int(page)
    if page:
        notices(request).append(f"{not_understood(request, 'page')} This is the first page.")
    return 1


def _filters(request: Request) -> Filters:
    valid = {}
    for name in _FILTERS:
        value = request.query_params.get(name, "").strip()
        if not value:
            continue
        try:
            Filters.parse({name: value})
        except InvalidInput:
            notices(request).append(f"{not_understood(request, name)} It was left out.")
        else:
            valid[name] = value
    return Filters.parse(valid)


PageNumber = Annotated[int, Depends(_page_number)]
ChosenFilters = Annotated[Filters, Depends(_filters)]
