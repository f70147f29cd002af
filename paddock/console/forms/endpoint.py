"""The admins' form for submitting an endpoint. Neither its key nor a URL's secret is echoed."""

import json
from typing import Any

from fastapi import Response
from pydantic import ValidationError

from domain.submission.endpoint import EndpointSpec
from paddock.console.forms.refusals import (
    IN_PLACE,
    Fields,
    Refusal,
    lacks_secret,
    validation_problems,
)
from paddock.console.pages import page, redirect
from paddock.console.visitor import Visitor
from services.submissions import actions

_SPEC_FIELDS = ("url", "model", "model_name", "api_key", "concurrency", "timeout")
_SAMPLING_FIELDS = ("temperature", "max_output_tokens")


def show(visitor: Visitor, fields: Fields, refusal: Refusal | None = None) -> Response:
    problems = refusal.problems if refusal else {}
    values = dict(fields)
    if _has_secret_url(fields):
        values["url"] = ""
        if IN_PLACE not in fields:
            problems = {"url": "Enter it again: it may hold a secret"} | problems
    return page(
        visitor,
        "endpoint",
        refusal.status if refusal else 200,
        values=values,
        refusal=refusal,
        problems=problems,
        defaults=EndpointSpec.model_construct(url="", model=""),
        lacks_key=lacks_secret(fields, "api_key"),
    )


def send(visitor: Visitor, fields: Fields) -> Response:
    try:
        extra_body = json.loads(fields.get("extra_body", "").strip() or "{}")
    except (ValueError, RecursionError):
        problem = 'Should be a JSON object, such as {"reasoning_effort": "none"}.'
        return show(visitor, fields, Refusal({"extra_body": problem}))
    sections = {"generation_params": _given(fields, _SAMPLING_FIELDS), "extra_body": extra_body}
    try:
        spec = EndpointSpec.model_validate(_given(fields, _SPEC_FIELDS) | sections)
    except ValidationError as error:
        names = (*_SPEC_FIELDS, *_SAMPLING_FIELDS, "extra_body")
        return show(visitor, fields, Refusal(validation_problems(error.errors(), names)))
    submission = actions.submit(visitor.context, spec, visitor.require_developer())
    return redirect(f"/s/{submission.id}")


def _given(fields: Fields, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := fields.get(name, "").strip())}


def _has_secret_url(fields: Fields) -> bool:
    """A login, a query or the key. The URL may be invalid, so it is not parsed."""
    url = fields.get("url", "")
    key = fields.get("api_key", "").strip()
    return "@" in url or "?" in url or bool(key and key in url)
