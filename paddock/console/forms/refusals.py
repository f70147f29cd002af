"""Why a form was refused, field by field, and how the error handler shows the form again."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fastapi import Depends, Request, Response, params

from domain.errors import PaddockError
from paddock.console.visitor import FormFields, Visitor

Fields = Mapping[str, str]
Problems = dict[str, str]  # by field, with "" for the form as a whole

IN_PLACE = "in_place"  # Sent by the script, which leaves passwords and files in their fields.


@dataclass(frozen=True)
class Refusal:
    problems: Problems = field(default_factory=dict)
    status: int = 422


ShowForm = Callable[[Visitor, Fields, Refusal], Response]


@dataclass(frozen=True)
class PostedForm:
    show: ShowForm
    fields: Fields
    csrf: str

    def refuse(self, visitor: Visitor, error: PaddockError, status: int) -> Response:
        if visitor.developer is None:
            problems = {}  # The page offers to sign in.
        elif self.csrf != visitor.csrf:
            problems = {"": "Your session has changed since this page was loaded. Send it again."}
        else:
            problems = problems_of(error, self.fields)
        return self.show(visitor, self.fields, Refusal(problems, status))


def kept_by(show: ShowForm) -> params.Depends:
    """A route's dependency: after any error, `show` renders the form instead of an error page."""

    def remember(request: Request, form: FormFields) -> None:
        has_input = any(value for name, value in form.items() if name not in ("csrf", IN_PLACE))
        # Another site must not get its own values into a form that has a valid token.
        is_ours = request.headers.get("Sec-Fetch-Site") not in ("cross-site", "same-site")
        if has_input and is_ours:
            request.state.posted_form = PostedForm(show, form, form.get("csrf", ""))

    dependency: params.Depends = Depends(remember)
    return dependency


def posted_form(request: Request) -> PostedForm | None:
    return getattr(request.state, "posted_form", None)


def problems_of(error: PaddockError, fields: Collection[str]) -> Problems:
    """Attach an error of the form "path.to.field: message" to that field."""
    path, _, message = str(error).partition(": ")
    name = path.rpartition(".")[2]
    return {name: _capitalized(message)} if message and name in fields else {"": str(error)}


def validation_problems(errors: Iterable[Mapping[str, Any]], fields: Collection[str]) -> Problems:
    """Pydantic's errors, each at the innermost field that the form has."""
    problems = {}
    for error in errors:
        names = [part for part in error["loc"] if part in fields]
        message = error["msg"].removeprefix("Value error, ").replace("Input should", "Should")
        if error["type"] == "missing":
            message = "Fill this in"
        problems[names[-1] if names else ""] = f"{_capitalized(message)}."
    return problems


def lacks_secret(fields: Fields, name: str) -> bool:
    """Whether this field was filled in once, and has been empty since the page was replaced."""
    if fields.get(name):
        return IN_PLACE not in fields
    return f"{name}_dropped" in fields


def _capitalized(message: str) -> str:
    return message[:1].upper() + message[1:]
