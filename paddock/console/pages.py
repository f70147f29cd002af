"""Renders templates. Everything is escaped, and the browser runs no script but ours."""

from datetime import UTC, datetime
from urllib.parse import urlencode

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.datastructures import URL

from domain.errors import PaddockError, Unauthenticated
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
_TITLES = {
    403: "Not allowed",
    404: "Not found",
    409: "Not now",
    413: "Too large",
    422: "That did not work",
    429: "Not so fast",
}


def page(visitor: Visitor, template: str, status: int = 200, **context: object) -> Response:
    def here(**changes: object) -> str:
        """This page's address with some of its query changed."""
        query = dict(visitor.request.query_params) | changes
        kept = urlencode({name: value for name, value in query.items() if value})
        return visitor.request.url.path + f"?{kept}" * bool(kept)

    html = _templates.get_template(f"{template}.html").render(visitor=visitor, here=here, **context)
    return visitor.remember(HTMLResponse(html, status, _HEADERS))


def see(path: str) -> Response:
    return RedirectResponse(path, 303)


def error_page(visitor: Visitor, error: PaddockError, status: int) -> Response:
    if isinstance(error, Unauthenticated):
        return see(f"/sign-in?{urlencode({'next': _way_back(visitor.request)})}")
    title = _TITLES.get(status, "Something went wrong")
    return page(
        visitor,
        "error",
        status,
        title=title,
        error=visitor.may_read(error) if status >= 500 else error,
    )


def _way_back(request: Request) -> str:
    url = request.url if request.method == "GET" else URL(request.headers.get("Referer", "/"))
    try:
        return url.path + f"?{url.query}" * bool(url.query)
    except ValueError:
        return "/"


def _ago(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    for unit, size in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if count := int(max(seconds, 0) // size):
            return f"{count} {unit}{'s' * (count > 1)} ago"
    return "just now"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 90 else f"{seconds / 60:.1f} min"


_templates = Environment(
    loader=PackageLoader("paddock.console"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {
    "ago": _ago,
    "duration": _duration,
    "escaped": escaped,
    "number": lambda value, spec=",.0f": "\N{EN DASH}" if value is None else format(value, spec),
}
