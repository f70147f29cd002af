"""Shows errors as HTML pages."""

from urllib.parse import urlencode

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import URL
from starlette.exceptions import HTTPException

from domain.errors import PaddockError, Unauthenticated
from paddock.api.errors import HttpFailure
from paddock.console.forms.queries import invalid_parameters, not_understood
from paddock.console.forms.refusals import posted_form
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
    visitor = Visitor.for_error_page(request, request.app.state.context)
    error = visitor.redact(failure.error) if failure.status >= 500 else failure.error
    response = _form_again(visitor, error, failure.status)
    if response is None and isinstance(error, Unauthenticated):
        return redirect(f"/sign-in?{urlencode({'next': _return_path(request)})}")
    response = response or _message_page(visitor, exception, error, failure.status)
    response.headers.update(failure.headers)
    return response


def _form_again(visitor: Visitor, error: PaddockError, status: int) -> Response | None:
    form = posted_form(visitor.request)
    # While the ledger is down, even a valid session looks signed out.
    if form is None or (status >= 500 and visitor.developer is None):
        return None
    try:
        return form.refuse(visitor, error, status)
    except PaddockError:  # The form cannot be shown either, perhaps for the same reason.
        return None


def _message_page(
    visitor: Visitor, exception: Exception, error: PaddockError, status: int
) -> Response:
    request = visitor.request
    message = str(error)
    onward = None
    if _is_unknown_page(request, exception):
        message = "There is no page at this address."
    elif isinstance(exception, RequestValidationError):
        problems = exception.errors()
        if names := invalid_parameters(problems):
            message = " ".join(not_understood(request, name) for name in names)
            if request.method == "GET" and request.query_params.keys() >= set(names):
                onward = _local(request.url.remove_query_params(names))
        elif any(problem["loc"][0] == "path" for problem in problems):
            message = "There is no page at this address."
    back = _return_path(request) if request.method == "POST" else None
    title = _TITLES.get(status, "Something went wrong")
    return page(visitor, "error", status, title=title, error=message, back=back, onward=onward)


def _is_unknown_page(request: Request, exception: Exception) -> bool:
    """Whether a browser requested a URL that matches no route."""
    no_route = isinstance(exception, HTTPException) and exception.status_code in (404, 405)
    return no_route and "text/html" in request.headers.get("Accept", "")


def _return_path(request: Request) -> str:
    """Where to go after signing in: the requested page, or the one that posted the form."""
    url = request.url if request.method == "GET" else URL(request.headers.get("Referer", "/"))
    return _local(url)


def _local(url: URL) -> str:
    """The path and query. Browsers would read a path with two leading slashes as another host."""
    try:
        path = "/" + url.path.lstrip("/\\")
        return f"{path}?{url.query}" if url.query else path
    except ValueError:
        return "/"
