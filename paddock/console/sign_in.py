"""Signing in and out."""

import re
from urllib.parse import urlencode

from fastapi import APIRouter, Response

from domain.errors import Unauthenticated
from paddock.console.pages import page, redirect
from paddock.console.visitor import AnyVisitor, FormFields, Visitor

router = APIRouter()

_LOCAL_PATH = re.compile(r"/(\w[!-\[\]-~]*)?|/\?[!-~]*")  # rules out open redirects


@router.get("/sign-in")
def sign_in_page(
    visitor: AnyVisitor, token: str = "", next: str = "/", refused: str = ""
) -> Response:
    if not token:
        return _page(visitor, next, is_key_refused=bool(refused))
    try:
        session = visitor.context.ledger.sessions.open_with_link(token)
    except Unauthenticated as error:
        return _page(visitor, next, link_error=error)
    return _start_session(visitor, session, next)


@router.post("/sign-in")
def sign_in(visitor: AnyVisitor, form: FormFields) -> Response:
    key = form.get("key", "").strip()
    next = local_path(form.get("next", ""), otherwise="/")
    try:
        session = visitor.context.ledger.sessions.open_with_key(key)
    except Unauthenticated:
        return redirect(f"/sign-in?{urlencode({'refused': 'key', 'next': next})}")
    return _start_session(visitor, session, next)


@router.post("/sign-out")
def sign_out(visitor: AnyVisitor) -> Response:
    visitor.context.ledger.sessions.close(visitor.cookie)
    return redirect("/")


def local_path(path: str, otherwise: str) -> str:
    return path if _LOCAL_PATH.fullmatch(path) else otherwise


def _page(
    visitor: Visitor,
    next: str,
    is_key_refused: bool = False,
    link_error: Unauthenticated | None = None,
) -> Response:
    status = 401 if is_key_refused or link_error else 200
    problems = {"is_key_refused": is_key_refused, "link_error": link_error}
    return page(visitor, "sign_in", status, next=local_path(next, otherwise="/"), **problems)


def _start_session(visitor: Visitor, session: str, next: str) -> Response:
    """Always issue a new cookie, to prevent session fixation."""
    ledger = visitor.context.ledger
    developer = ledger.sessions.developer(session)
    if developer and visitor.developer is None:  # The old cookie was the only way to these chats.
        ledger.chats.hand_over(visitor.voter.uid, developer.uid)
    ledger.sessions.close(visitor.cookie)
    return visitor.set_cookie(redirect(local_path(next, otherwise="/")), session)
