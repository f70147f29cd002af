"""Shows errors as HTML pages."""

from urllib.parse import urlencode

from fastapi import Request, Response
from starlette.datastructures import URL
from starlette.exceptions import HTTPException

from domain.errors import PaddockError, Unauthenticated
from paddock.api.errors import HttpFailure
from paddock.console.pages import page, redirect
from paddock.console.routes import CONSOLE_ROUTES
from paddock.console.visitor import Visitor

_TITLES = {
    403: "Not allowed",
    404: "Not found",
    409: "Not possible right now",
    413: "Too large",
    422: "Invalid input",
    429: "Too many requests",
}


def wants_error_page(request: Request, exception: Exception) -> bool:
    is_console_route = request.scope.get("route") in CONSOLE_ROUTES
    return is_console_route or _is_unknown_page(request, exception)


def error_page(request: Request, exception: Exception, failure: HttpFailure) -> Response:
    error = failure.error
    if isinstance(error, Unauthenticated):
        return redirect(f"/sign-in?{urlencode({'next': _return_path(request)})}")
    visitor = Visitor.for_error_page(request, request.app.state.context)
    if _is_unknown_page(request, exception):
        error = PaddockError("There is no page at this address.")
    elif failure.status >= 500:
        error = visitor.redact(error)
    title = _TITLES.get(failure.status, "Something went wrong")
    response = page(visitor, "error", failure.status, title=title, error=error)
    response.headers.update(failure.headers)
    return response


def _is_unknown_page(request: Request, exception: Exception) -> bool:
    """Whether a browser requested a URL that matches no route."""
    no_route = isinstance(exception, HTTPException) and exception.status_code in (404, 405)
    return no_route and "text/html" in request.headers.get("Accept", "")


def _return_path(request: Request) -> str:
    """Where to go after signing in: the requested page, or the one that posted the form."""
    url = request.url if request.method == "GET" else URL(request.headers.get("Referer", "/"))
    try:
        return f"{url.path}?{url.query}" if url.query else url.path
    except ValueError:
        return "/"
