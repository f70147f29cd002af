"""Who is at the browser: a cookie that may belong to a session, and the token that forms carry."""

import hmac
import secrets
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request, Response

from blocks.ledger.auth import SESSION_LIFE
from domain.errors import Forbidden, PaddockError, Unauthenticated
from domain.submission.submission import Developer, Submission
from paddock.api.auth import TheContext
from services.context import Context


@dataclass(frozen=True)
class Visitor:
    request: Request
    context: Context
    cookie: str
    developer: Developer | None

    @classmethod
    def of(cls, request: Request, context: Context) -> "Visitor":
        cookie = request.cookies.get(_cookie_name(context))
        developer = context.ledger.sessions.developer(cookie) if cookie else None
        return cls(request, context, cookie or secrets.token_urlsafe(32), developer)

    @classmethod
    def refused(cls, request: Request, context: Context) -> "Visitor":
        """For an error page, which must do without the ledger too."""
        with suppress(PaddockError):
            return getattr(request.state, "visitor", None) or cls.of(request, context)
        cookie = request.cookies.get(_cookie_name(context))
        return cls(request, context, cookie or secrets.token_urlsafe(32), None)

    @property
    def csrf(self) -> str:
        """Another site can make a browser send the cookie, but cannot know this."""
        return self.context.ledger.arena.pseudonym("csrf", self.cookie)

    @property
    def voter(self) -> Developer:
        """No developer's name has a space."""
        anonymous = f"visitor {self.context.ledger.arena.pseudonym('visitor', self.cookie)}"
        return self.developer or Developer(uid=anonymous)

    @property
    def member(self) -> Developer:
        if self.developer is None:
            raise Unauthenticated("Sign in to go on.")
        return self.developer

    def owns(self, submission: Submission) -> bool:
        return self.developer is not None and self.developer.can_access(submission)

    def may_read(self, error: PaddockError) -> PaddockError:
        """A fault of the platform may name its paths and hosts."""
        if error.http_status != PaddockError.http_status or (
            self.developer and self.developer.admin
        ):
            return error
        return PaddockError("The platform ran into a problem.", "Try again, or tell its admin.")

    def remember(self, response: Response, cookie: str | None = None) -> Response:
        scheme = self.request.headers.get("X-Forwarded-Proto", self.request.url.scheme)
        response.set_cookie(
            _cookie_name(self.context),
            cookie or self.cookie,
            max_age=int(SESSION_LIFE.total_seconds()),
            httponly=True,
            samesite="lax",
            secure=scheme == "https",
        )
        return response


def _cookie_name(context: Context) -> str:
    """Cookies know no ports, and two platforms may run side by side."""
    return f"paddock_{context.ledger.arena.pseudonym('cookie')[:8]}"


async def _form(request: Request) -> dict[str, str]:
    if request.method != "POST":
        return {}
    async with request.form(max_part_size=sys.maxsize) as form:  # The whole body is bounded.
        return {k: text.replace("\r\n", "\n") for k, text in form.items() if isinstance(text, str)}


Form = Annotated[dict[str, str], Depends(_form)]


def _anyone(request: Request, context: TheContext, form: Form) -> Visitor:
    request.state.visitor = visitor = Visitor.of(request, context)
    sent = form.pop("csrf", "").encode()
    if request.method == "POST" and not hmac.compare_digest(sent, visitor.csrf.encode()):
        raise Forbidden(
            "That form has expired, or came from another site.",
            "Allow cookies, reload the page and try again.",
        )
    return visitor


Anyone = Annotated[Visitor, Depends(_anyone)]


def _admitted(visitor: Anyone) -> Visitor:
    if visitor.developer is None and not visitor.context.settings.public:
        raise Unauthenticated("This platform is not public.")
    return visitor


Guest = Annotated[Visitor, Depends(_admitted)]


def _own(submission_id: str, visitor: Guest) -> Submission:
    developer = visitor.member
    developer.require_access(submission := visitor.context.ledger.submissions.get(submission_id))
    return submission


Own = Annotated[Submission, Depends(_own)]
