"""Checks access control on every route, including hidden routes and console pages."""

import pytest

from domain.submission.submission import Developer
from tests.support.in_process import ADA

EVE = Developer(uid="eve")
OPEN = {
    "/health",
    "/health/live",
    "/competitions",
    "/openapi.json",
    "/docs",
    "/sign-in",
    "/sign-out",
    "/review/{token}",
    "/review/{token}/{number}",
}
PUBLIC = {
    "/leaderboard",
    "/leaderboards",
    "/latest_leaderboard",
    "/",
    "/judged",
    "/kept",
    "/keep_rates",
    "/s/{submission_id}",
}
ADMIN_ONLY = (
    "/keys",
    "/votes",
    "/voters",
    "/preferences",
    "/rankers/",
    "/probes",
    "/rescore",
    "/models/submit_endpoint",
)
PAGES = ("/s/", "/arena", "/chats/", "/submit", "/mine", "/compare", "/voters")


def is_page(template):
    return template in ("/", "/judged", "/kept") or template.startswith(PAGES)


def visit(browser, method, path):
    return browser.form(path) if method == "POST" else browser.get(path)


@pytest.mark.parametrize("public", [True, False])
def test_every_route_but_the_open_ones_needs_a_valid_key(site, public):
    site = site.with_settings(public=public)
    anyone = site.browser()
    signed_in = site.browser(ADA)
    wrong = {"Authorization": "Bearer pk_wrong"}
    checked = set()
    for method, template, path in site.routes():
        is_public = public and (template in PUBLIC or template.startswith(("/arena", "/chats/")))
        is_redirect = (method, template) == ("GET", "/arena/with")
        if is_public or is_redirect or template in OPEN:
            continue
        checked.add((method, template))
        if is_page(template):
            assert visit(anyone, method, path).headers["Location"].startswith("/sign-in"), path
            continue
        assert anyone.request(method, path).status_code == 401, path
        assert anyone.request(method, path, headers=wrong).status_code == 401, path
        assert signed_in.request(method, path).status_code == 401, path
    assert {("GET", "/models/{submission_id}/teardown"), ("POST", "/submit")} < checked


def test_a_developer_cannot_use_admin_routes_or_another_developers_resources(site):
    eve = site.client(EVE)
    browser = site.browser(EVE)
    checked = set()
    before = site.client(ADA).get("/submissions").json()
    for method, template, path in site.routes():
        if ("_id}" in template and template not in PUBLIC) or template.startswith(ADMIN_ONLY):
            checked.add((method, template))
            if is_page(template):
                response = browser.form(path, vote="a") if method == "POST" else browser.get(path)
            else:
                response = eve.request(method, path, json={"vote": "a"})
            is_secret = "submission_id" not in template and (
                "battle_id" in template or "chat_id" in template
            )
            assert response.status_code == (404 if is_secret else 403), path
    assert {
        ("GET", "/models/{submission_id}/teardown"),
        ("GET", "/s/{submission_id}/play"),
    } < checked
    assert eve.post("/rankers").status_code == 403
    assert eve.get("/models/").json() == {}
    assert eve.get("/submissions").json() == []
    assert site.client(ADA).get("/submissions").json() == before != []
