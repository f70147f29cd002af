"""Who is at the browser: a cookie that may belong to a session, and the token that forms carry."""

import hmac
import secrets
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request, Response

from blocks.ledger.sessions import SESSION_LIFE
from domain.errors import Forbidden, PaddockError, Unauthenticated
from domain.submission import Developer, Submission
from flows.world import World
from paddock.api.auth import TheWorld


@dataclass(frozen=True)
class Visitor:
    request: Request
    world: World
    cookie: str
    developer: Developer | None

    @classmethod
    def of(cls, request: Request, world: World) -> "Visitor":
        cookie = request.cookies.get(_cookie_name(world))
        developer = world.ledger.sessions.developer(cookie) if cookie else None
        return cls(request, world, cookie or secrets.token_urlsafe(32), developer)

    @classmethod
    def refused(cls, request: Request, world: World) -> "Visitor":
        """For an error page, which must do without the ledger too."""
        with suppress(PaddockError):
            return getattr(request.state, "visitor", None) or cls.of(request, world)
        cookie = request.cookies.get(_cookie_name(world))
        return cls(request, world, cookie or secrets.token_urlsafe(32), None)

    @property
    def csrf(self) -> str:
        """Another site can make a browser send the cookie, but cannot know this."""
        return self.world.ledger.arena.pseudonym("csrf", self.cookie)

    @property
    def voter(self) -> Developer:
        """No developer's name has a space."""
        anonymous = f"visitor {self.world.ledger.arena.pseudonym('visitor', self.cookie)}"
        return self.developer or Developer(uid=anonymous)

    @property
    def member(self) -> Developer:
        if self.developer is None:
            raise Unauthenticated("Sign in to go on.")
        return self.developer

    def owns(self, submission: Submission) -> bool:
        return self.developer is not None and self.developer.may_touch(submission)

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
            _cookie_name(self.world),
            cookie or self.cookie,
            max_age=int(SESSION_LIFE.total_seconds()),
            httponly=True,
            samesite="lax",
            secure=scheme == "https",
        )
        return response


def _cookie_name(world: World) -> str:
    """Cookies know no ports, and two platforms may run side by side."""
    return f"paddock_{world.ledger.arena.pseudonym('cookie')[:8]}"


async def _form(request: Request) -> dict[str, str]:
    if request.method != "POST":
        return {}
    async with request.form(max_part_size=sys.maxsize) as form:  # The whole body is bounded.
        return {k: text.replace("\r\n", "\n") for k, text in form.items() if isinstance(text, str)}


Form = Annotated[dict[str, str], Depends(_form)]


def _anyone(request: Request, world: TheWorld, form: Form) -> Visitor:
    request.state.visitor = visitor = Visitor.of(request, world)
    sent = form.pop("csrf", "").encode()
    if request.method == "POST" and not hmac.compare_digest(sent, visitor.csrf.encode()):
        raise Forbidden(
            "That form has expired, or came from another site.",
            "Allow cookies, reload the page and try again.",
        )
    return visitor


Anyone = Annotated[Visitor, Depends(_anyone)]


def _admitted(visitor: Anyone) -> Visitor:
    if visitor.developer is None and not visitor.world.settings.public:
        raise Unauthenticated("This platform is not public.")
    return visitor


Guest = Annotated[Visitor, Depends(_admitted)]


def _own(submission_id: str, visitor: Guest) -> Submission:
    developer = visitor.member
    developer.require_own(submission := visitor.world.ledger.submissions.get(submission_id))
    return submission


Own = Annotated[Submission, Depends(_own)]
