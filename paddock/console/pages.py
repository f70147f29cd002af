"""Renders templates, with autoescaping and a strict content security policy."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime
from urllib.parse import urlencode

from fastapi import Response
from fastapi.responses import HTMLResponse, RedirectResponse, StreamingResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.responses import Content

from domain.deployment.resources import describe_quantization
from domain.submission.variants import version_of, versioned
from paddock.console.forms.queries import notices
from paddock.console.spec_form import escaped
from paddock.console.visitor import Visitor

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; style-src 'self' 'unsafe-inline'; object-src 'none'; "
        "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def page(visitor: Visitor, template: str, status: int = 200, **variables: object) -> Response:
    def url_with(**changes: object) -> str:
        """This page's URL with some query parameters changed. Empty ones are dropped."""
        parameters = dict(visitor.request.query_params) | changes
        query = urlencode({name: value for name, value in parameters.items() if value})
        path = visitor.request.url.path
        return f"{path}?{query}" if query else path

    html = _templates.get_template(f"{template}.html").render(
        visitor=visitor, url_with=url_with, notices=notices(visitor.request), **variables
    )
    return visitor.set_cookie(HTMLResponse(html, status, _HEADERS))


def redirect(path: str) -> Response:
    return RedirectResponse(path, 303)


async def download_or(
    visitor: Visitor, file: StreamingResponse, reason: str, back: str
) -> Response:
    """The file, or if it has no rows, a page that gives the reason."""
    chunks = aiter(file.body_iterator)
    start = [await anext(chunks)] if file.media_type == "text/csv" else []  # its header
    rows = await anext(chunks, None)
    if rows is None:
        return page(visitor, "error", title="Nothing to download", error=reason, back=back)

    async def whole_file() -> AsyncIterator[Content]:
        for chunk in (*start, rows):
            yield chunk
        async for chunk in chunks:
            yield chunk

    file.body_iterator = whole_file()
    return file


def _ago(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    for unit, unit_seconds in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        count = int(seconds // unit_seconds)
        if count == 1:
            return f"1 {unit} ago"
        if count > 1:
            return f"{count} {unit}s ago"
    return "just now"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 90 else f"{seconds / 60:.1f} min"


def _number(value: float | None, spec: str = ",.0f") -> str:
    return "\N{EN DASH}" if value is None else format(value, spec)


_templates = Environment(
    loader=PackageLoader("paddock.console"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {"ago": _ago, "duration": _duration, "escaped": escaped, "number": _number}
_templates.filters["describe_quantization"] = describe_quantization
_templates.filters |= {"version_of": version_of, "versioned": versioned}
