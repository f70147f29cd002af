"""Signing in to the console, and out."""

import pytest

from domain.submission.submission import Developer
from tests.support.console import ANN, browser, post


def test_a_link_works_once_and_a_session_ends_with_its_key_or_on_signing_out(context):
    key = context.ledger.api_keys.create(ANN)
    first = browser(context)
    second = browser(context)
    headers = {"Authorization": f"Bearer {key.key}"}
    link = first.post("/sign-in-links", headers=headers).json()["path"]
    first.get(link)
    assert first.get("/mine").url.path == "/mine"
    assert second.get(link).status_code == 401

    second.cookies = first.cookies
    post(first, "/sign-out")
    assert second.get("/mine").url.path == "/sign-in"
    assert "unknown or revoked" in post(first, "/sign-in", key="pk_wrong").text
    assert post(first, "/sign-in", key=f" {key.key}\n", next="/mine").url.path == "/mine"
    for elsewhere in ("//example.org", "/\\example.org", "https://example.org"):
        assert post(first, "/sign-in", key=key.key, next=elsewhere).url == "http://testserver/"
    context.ledger.api_keys.revoke(key.id)
    assert first.get("/mine").url.path == "/sign-in"


@pytest.mark.parametrize("signed_in", [None, ANN])
@pytest.mark.parametrize(("fate", "says"), [("used", "has been used"), ("revoked", "been revoked")])
def test_a_dead_link_says_why_and_leaves_the_session_alone(context, signed_in, fate, says):
    key = context.ledger.api_keys.create(Developer(uid="bob"))
    token = context.ledger.sessions.make_link(key.key)
    if fate == "used":
        context.ledger.sessions.open_with_link(token)
    else:
        context.ledger.api_keys.revoke(key.id)
    client = browser(context, signed_in)
    page = client.get("/sign-in", params={"token": token})
    assert (page.status_code, says in page.text) == (401, True)
    assert ("still signed in as <b>ann" in page.text) == bool(signed_in)
    assert client.get("/mine").url.path == ("/mine" if signed_in else "/sign-in")


def test_a_refused_key_is_answered_by_a_redirect_that_does_not_hold_it(context):
    page = post(browser(context), "/sign-in", key="pk_wrong", next="/mine")
    assert (page.request.method, page.status_code) == ("GET", 401)
    assert 'name="next" value="/mine"' in page.text
    assert "pk_wrong" not in f"{page.url}{page.text}"
