"""Signing in and out."""

import re

from fastapi import APIRouter, Response

from domain.errors import Unauthenticated
from paddock.console.pages import page, see
from paddock.console.visitor import Anyone, Form, Visitor

router = APIRouter()


@router.get("/sign-in")
def ask(visitor: Anyone, token: str = "", next: str = "/") -> Response:
    if not token:
        return page(visitor, "sign_in", next=next, error=None)
    try:
        return _enter(visitor, visitor.context.ledger.sessions.open_with_link(token), next)
    except Unauthenticated as error:
        return (
            see("/") if visitor.developer else page(visitor, "sign_in", 401, next=next, error=error)
        )


@router.post("/sign-in")
def sign_in(visitor: Anyone, form: Form) -> Response:
    key, next = form.get("key", "").strip(), form.get("next", "/")
    try:
        return _enter(visitor, visitor.context.ledger.sessions.open_with_key(key), next)
    except Unauthenticated as error:
        return page(visitor, "sign_in", 401, next=next, error=error)


@router.post("/sign-out")
def sign_out(visitor: Anyone) -> Response:
    visitor.context.ledger.sessions.close(visitor.cookie)
    return see("/")


def _enter(visitor: Visitor, session: str, next: str) -> Response:
    """With a new cookie, so that one planted earlier gains nothing."""
    visitor.context.ledger.sessions.close(visitor.cookie)
    on_this_site = re.fullmatch(r"/(\w[!-\[\]-~]*)?|/\?[!-~]*", next)
    return visitor.remember(see(next if on_this_site else "/"), session)
