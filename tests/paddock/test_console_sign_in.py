"""Signing in to the console, and out."""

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
