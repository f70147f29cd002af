"""Maps exceptions to HTTP statuses and to the API's one error shape."""

import math
from typing import Any, NamedTuple

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from domain.errors import (
    EndpointRateLimited,
    InvalidInput,
    PaddockError,
    Unauthenticated,
    Unavailable,
    explain,
)
from domain.values import Value, invalid
from paddock.api.rate_limits import RateLimited

RETRY_AFTER_SECONDS = 2

# `Exception` alone would not do: Starlette re-raises after that handler, which logs a traceback.
HANDLED_EXCEPTIONS = (
    PaddockError,
    RequestValidationError,
    HTTPException,
    RecursionError,
    Exception,
)

# The media type is explicit, or a streaming route would document its errors as streams too.
_JSON_ERROR = {"content": {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}}
OPENAPI_RESPONSES: dict[int | str, dict[str, Any]] = {"4XX": _JSON_ERROR, "5XX": _JSON_ERROR}


class Problem(Value):
    message: str  # what happened, and what to do


class Error(Value):
    """The body of every error response, in the format that OpenAI clients expect."""

    error: Problem


class HttpFailure(NamedTuple):
    error: PaddockError
    status: int
    headers: dict[str, str]


def describe(request: Request, exception: BaseException) -> HttpFailure:
    if isinstance(exception, HTTPException):
        return _describe_http_exception(request, exception)
    error: PaddockError
    if isinstance(exception, RequestValidationError):
        error = invalid(exception.errors())
    elif isinstance(exception, RecursionError):
        error = InvalidInput("The body is nested too deeply.", "Send a flatter one.")
    else:
        error = explain(exception)

    headers = {}
    if isinstance(error, RateLimited):
        headers["Retry-After"] = str(error.retry_after)
    elif isinstance(error, EndpointRateLimited) and error.retry_after:
        headers["Retry-After"] = str(math.ceil(error.retry_after))
    elif isinstance(error, Unavailable):
        headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
    return HttpFailure(error, error.http_status, headers)


def json_response(failure: HttpFailure) -> JSONResponse:
    body = Error(error=Problem(message=str(failure.error)))
    response = JSONResponse(body.model_dump(), failure.status, failure.headers)
    if isinstance(failure.error, Unauthenticated):
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _describe_http_exception(request: Request, exception: HTTPException) -> HttpFailure:
    """Replace the framework's generic messages about a body with ones that say what to do."""
    cause = exception.__cause__
    if isinstance(cause, RecursionError):
        return describe(request, cause)
    if isinstance(cause, UnicodeDecodeError):
        error = PaddockError("The body is not valid UTF-8.", "Encode it as UTF-8.")
    elif exception.status_code == 413:
        error = request.state.body_limit.error()
    else:
        error = PaddockError(exception.detail)
    return HttpFailure(error, exception.status_code, dict(exception.headers or {}))
