"""The console's visitor: session cookie, CSRF token, and the dependencies that check them."""

import hmac
import secrets
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request, Response
from starlette.datastructures import UploadFile

from blocks.ledger.auth import SESSION_LIFETIME
from domain.errors import Forbidden, PaddockError, Unauthenticated
from domain.submission.submission import Developer, Submission
from paddock.api.auth import ContextDep
from paddock.api.rate_limits import client_address
from paddock.api.uploads import Upload
from services.context import Context


@dataclass(frozen=True)
class Visitor:
    request: Request
    context: Context
    cookie: str
    developer: Developer | None

    @classmethod
    def of(cls, request: Request, context: Context) -> "Visitor":
        cookie = _cookie(request, context)
        developer = context.ledger.sessions.developer(cookie) if cookie else None
        return cls(request, context, cookie or secrets.token_urlsafe(32), developer)

    @classmethod
    def for_error_page(cls, request: Request, context: Context) -> "Visitor":
        """Like `of`, but falls back to an anonymous visitor if the ledger is down."""
        with suppress(PaddockError):
            return getattr(request.state, "visitor", None) or cls.of(request, context)
        cookie = _cookie(request, context)
        return cls(request, context, cookie or secrets.token_urlsafe(32), None)

    @property
    def csrf(self) -> str:
        """The CSRF token. Another site can make a browser send the cookie, but cannot read this."""
        return self.context.ledger.arena.pseudonym("csrf", self.cookie)

    @property
    def voter(self) -> Developer:
        """Anonymous ids contain a space, so they cannot collide with a developer's name."""
        anonymous = f"visitor {self.context.ledger.arena.pseudonym('visitor', self.cookie)}"
        return self.developer or Developer(uid=anonymous)

    @property
    def anonymous_address(self) -> str | None:
        """The address to limit by, or None for a visitor who is signed in."""
        return None if self.developer else client_address(self.request)

    @property
    def upload(self) -> Upload | None:
        """The posted form's field `file`."""
        return getattr(self.request.state, "upload", None)

    def require_developer(self) -> Developer:
        if self.developer is None:
            raise Unauthenticated("Sign in to continue.")
        return self.developer

    def owns(self, submission: Submission) -> bool:
        return self.developer is not None and self.developer.can_access(submission)

    def redact(self, error: PaddockError) -> PaddockError:
        """Hide internal errors from non-admins, since they may contain paths and hostnames."""
        is_internal = error.http_status == 500
        is_admin = self.developer is not None and self.developer.admin
        if is_admin or not is_internal:
            return error
        return PaddockError("The platform ran into a problem.", "Try again, or tell its admin.")

    def set_cookie(self, response: Response, cookie: str | None = None) -> Response:
        response.set_cookie(
            _cookie_name(self.context),
            cookie or self.cookie,
            max_age=int(SESSION_LIFETIME.total_seconds()),
            httponly=True,
            samesite="lax",
            secure=self._scheme == "https",
        )
        return response

    @property
    def origin(self) -> str:
        """The address at which this visitor reaches the platform."""
        return f"{self._scheme}://{self.request.url.netloc}"

    @property
    def _scheme(self) -> str:
        return self.request.headers.get("X-Forwarded-Proto", self.request.url.scheme)


def _cookie(request: Request, context: Context) -> str | None:
    """Python 3.14 refuses to send back a cookie that has control characters."""
    cookie = request.cookies.get(_cookie_name(context), "")
    return cookie if cookie.isprintable() else None


def _cookie_name(context: Context) -> str:
    """Unique per platform: cookies are shared across ports, and two may run on one host."""
    return f"paddock_{context.ledger.arena.pseudonym('cookie')[:8]}"


async def _form(request: Request) -> dict[str, str]:
    if request.method != "POST":
        return {}
    # No limit per field is needed, since the size of the whole body is limited.
    async with request.form(max_part_size=sys.maxsize) as form:
        file = form.get("file")
        # It is closed with the form. With no file chosen, browsers send a part with no name.
        if isinstance(file, UploadFile) and (file.filename or file.size):
            request.state.upload = Upload(await file.read(), file.filename or "The file")
        return {
            name: text.replace("\r\n", "\n") for name, text in form.items() if isinstance(text, str)
        }


FormFields = Annotated[dict[str, str], Depends(_form)]


def _any_visitor(request: Request, context: ContextDep, form: FormFields) -> Visitor:
    visitor = Visitor.of(request, context)
    request.state.visitor = visitor
    token = form.pop("csrf", "").encode()
    if request.method == "POST" and not hmac.compare_digest(token, visitor.csrf.encode()):
        raise Forbidden(
            "That form has expired, or came from another site.",
            "Allow cookies, reload the page and try again.",
        )
    return visitor


AnyVisitor = Annotated[Visitor, Depends(_any_visitor)]


def _allowed_visitor(visitor: AnyVisitor) -> Visitor:
    """Anyone on a public platform, and only those who are signed in on a private one."""
    if visitor.developer is None and not visitor.context.settings.public:
        raise Unauthenticated("This platform is not public.")
    return visitor


AllowedVisitor = Annotated[Visitor, Depends(_allowed_visitor)]


def _owned_submission(submission_id: str, visitor: AllowedVisitor) -> Submission:
    developer = visitor.require_developer()
    submission = visitor.context.ledger.submissions.get(submission_id)
    developer.require_access(submission)
    return submission


OwnedSubmission = Annotated[Submission, Depends(_owned_submission)]
