"""Signing in and out."""

import re

from fastapi import APIRouter, Response

from domain.errors import Unauthenticated
from paddock.console.pages import page, redirect
from paddock.console.visitor import AnyVisitor, FormFields, Visitor

router = APIRouter()

_LOCAL_PATH = re.compile(r"/(\w[!-\[\]-~]*)?|/\?[!-~]*")  # rules out open redirects


@router.get("/sign-in")
def sign_in_page(visitor: AnyVisitor, token: str = "", next: str = "/") -> Response:
    if not token:
        return page(visitor, "sign_in", next=next, error=None)
    try:
        session = visitor.context.ledger.sessions.open_with_link(token)
    except Unauthenticated as error:
        if visitor.developer:
            return redirect("/")
        return page(visitor, "sign_in", 401, next=next, error=error)
    return _start_session(visitor, session, next)


@router.post("/sign-in")
def sign_in(visitor: AnyVisitor, form: FormFields) -> Response:
    key = form.get("key", "").strip()
    next = form.get("next", "/")
    try:
        session = visitor.context.ledger.sessions.open_with_key(key)
    except Unauthenticated as error:
        return page(visitor, "sign_in", 401, next=next, error=error)
    return _start_session(visitor, session, next)


@router.post("/sign-out")
def sign_out(visitor: AnyVisitor) -> Response:
    visitor.context.ledger.sessions.close(visitor.cookie)
    return redirect("/")


def _start_session(visitor: Visitor, session: str, next: str) -> Response:
    """Always issue a new cookie, to prevent session fixation."""
    visitor.context.ledger.sessions.close(visitor.cookie)
    target = next if _LOCAL_PATH.fullmatch(next) else "/"
    return visitor.set_cookie(redirect(target), session)
