"""Walks every route, those that the schema hides and the console's too."""

import pytest

from domain.submission.submission import Developer
from tests.support.in_process import ADA

EVE = Developer(uid="eve")
OPEN = {"/health", "/health/live", "/competitions", "/openapi.json", "/docs"}
OPEN |= {"/sign-in", "/sign-out"}
PUBLIC = {"/leaderboard", "/leaderboards", "/latest_leaderboard", "/", "/judged"}
PUBLIC |= {"/s/{submission_id}"}
PAGES = ("/s/", "/arena", "/submit", "/mine", "/judged")


def is_page(template):
    return template == "/" or (template.startswith(PAGES) and "_leaderboards" not in template)


def visit(browser, method, path):
    return browser.form(path) if method == "POST" else browser.get(path)


@pytest.mark.parametrize("public", [True, False])
def test_every_route_but_the_open_ones_needs_a_valid_key(site, public):
    site = site.with_settings(public=public)
    anyone, signed_in = site.browser(), site.browser(ADA)
    wrong, walked = {"Authorization": "Bearer pk_wrong"}, set()
    for method, template, path in site.routes():
        shown = public and (template in PUBLIC or template.startswith("/arena"))
        if shown or template in OPEN or (method, template) == ("GET", "/arena/with"):  # a redirect
            continue
        walked.add((method, template))
        if is_page(template):
            assert visit(anyone, method, path).headers["Location"].startswith("/sign-in"), path
            continue
        assert anyone.request(method, path).status_code == 401, path
        assert anyone.request(method, path, headers=wrong).status_code == 401, path
        assert signed_in.request(method, path).status_code == 401, path
    assert {("GET", "/models/{submission_id}/teardown"), ("POST", "/submit")} < walked


def test_a_developer_touches_nothing_of_anothers_and_nothing_of_the_admins(site):
    eve, browser, walked = site.client(EVE), site.browser(EVE), set()
    before = site.client(ADA).get("/submissions").json()
    admins = ("/keys", "/votes", "/preferences", "/rankers/", "/probes", "/rescore")
    for method, template, path in site.routes():
        if ("_id}" in template and template not in PUBLIC) or template.startswith(admins):
            walked.add((method, template))
            if is_page(template):
                answer = browser.form(path, vote="a") if method == "POST" else browser.get(path)
            else:
                answer = eve.request(method, path, json={"vote": "a"})
            assert answer.status_code == (404 if "battle_id" in template else 403), path
    assert {
        ("GET", "/models/{submission_id}/teardown"),
        ("GET", "/s/{submission_id}/play"),
    } < walked
    assert eve.post("/rankers").status_code == 403
    assert (eve.get("/models/").json(), eve.get("/submissions").json()) == ({}, [])
    assert site.client(ADA).get("/submissions").json() == before != []
