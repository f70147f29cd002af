"""Aliases, on the API and in the console."""

import pytest

from domain.arena.standing import Retirement
from domain.submission.alias import MAX_ALIASES
from domain.submission.lifecycle import Status
from domain.submission.submission import ADMIN, Developer
from services.arena.retirement import past_grace
from tests.support.in_process import ADA
from tests.support.ledger import move, submit
from tests.support.platform import HELLO

FIRST, SECOND, FAILED = "old-model_v1", "old-model_v2", "old-model_v3"
EVE = Developer(uid="eve")


def point(client, name, target):
    return client.put(f"/aliases/{name}", json={"submission_id": target})


def test_every_route_that_reads_a_submission_answers_alike_for_its_alias(site):
    ada = site.client(ADA)
    browser = site.browser(ADA)
    point(ada, "production", FIRST).raise_for_status()
    ada.post("/feedback/production", json=HELLO | {"thumbs_up": True}).raise_for_status()
    compared = 0
    for method, template, path in site.routes():
        changes = template.endswith(("deactivate", "redeploy", "teardown", "evaluate"))
        if method != "GET" or "{submission_id}" not in template or changes or "/v1/" in template:
            continue
        if "{chat_id}" in template:  # The seeded home has no chat.
            continue
        is_page = template.startswith("/s/")
        client = browser if is_page else ada
        by_id, by_alias = client.get(path), client.get(path.replace(FIRST, "production"))
        assert by_alias.status_code == by_id.status_code == 200, template
        assert is_page or by_alias.content == by_id.content, template
        compared += 1
    assert compared >= 9
    assert ada.post("/models/production/deactivate").json()["submission_id"] == FIRST


def test_v1_lists_an_alias_and_says_which_submission_answered(site):
    ada = site.client(ADA)
    request = {"model": "production", "messages": [{"role": "user", "content": "Hi"}]}
    for target in (FIRST, SECOND):
        moved = point(ada, "production", target).json()
        assert ada.post("/v1/chat/completions", json=request).json()["model"] == target
    assert moved["previous_id"] == FIRST
    listed = [each["id"] for each in ada.get("/v1/models").json()["data"]]
    assert listed == [FIRST, SECOND, "production"]
    assert ada.get("/v1/models/production").json()["id"] == "production"
    assert f"now names {SECOND}" in ada.get(f"/models/{FIRST}").text
    assert site.client(EVE).post("/v1/chat/completions", json=request).status_code == 403

    ada.delete("/aliases/production").raise_for_status()
    assert ada.post("/v1/chat/completions", json=request).status_code == 404
    assert ada.delete("/aliases/production").status_code == 404


def test_blends_and_judgings_store_real_ids(site):
    ada = site.client(ADA)
    point(ada, "production", FIRST)
    members = {"submissions": ["production", SECOND]}
    assert ada.post("/models/submit_blend", json=members).json()["submissions"] == [FIRST, SECOND]
    assert ada.post("/comparisons", json=members).json()["submissions"] == [FIRST, SECOND]
    twice = ada.post("/models/submit_blend", json=["production", FIRST])
    assert (twice.status_code, "are the same" in twice.text) == (422, True)
    assert point(ada, "staging", "production").json()["submission_id"] == FIRST


def test_only_its_setter_or_an_admin_changes_an_alias(site):
    ada, eve, admin = map(site.client, (ADA, EVE, ADMIN))
    eves = submit(site.context.ledger, EVE).id
    assert point(eve, "stolen", FIRST).status_code == 403
    point(ada, "production", FIRST).raise_for_status()
    assert point(eve, "production", eves).status_code == 403
    assert eve.delete("/aliases/production").status_code == 403
    assert eve.get("/aliases").json() == []

    point(admin, "production", SECOND).raise_for_status()
    assert point(ada, "production", FIRST).status_code == 403
    assert [each["submission_id"] for each in ada.get("/aliases").json()] == [SECOND]


@pytest.mark.parametrize(
    "name", ["logged", "arena", "submit", "submit_blend", "new_v1", "Prod", "-x", "a b", "x" * 65]
)
def test_a_name_that_could_be_taken_for_something_else_is_refused(site, name):
    assert point(site.client(ADA), name, FIRST).status_code == 422


def test_an_alias_outlives_a_teardown_but_is_not_given_to_a_dead_submission(site):
    ada = site.client(ADA)
    assert point(ada, "production", FAILED).status_code == 409
    point(ada, "production", FIRST)
    ledger = site.context.ledger
    move(ledger, ledger.submissions.get("production"), Status.TORNDOWN)
    assert f"{FIRST} is torndown" in ada.post("/models/production/chat", json=HELLO).text
    statuses = [point(ada, f"n{n}", SECOND).status_code for n in range(MAX_ALIASES + 1)]
    assert statuses == [200] * MAX_ALIASES + [409]


def test_a_retired_submission_keeps_its_weights_while_it_has_an_alias(site):
    context = site.with_settings(retire_grace=0).context
    retirement = Retirement(reason="it lost", early=True, battles=1, attempt=1)
    for name in (FIRST, SECOND):
        move(
            context.ledger,
            context.ledger.submissions.get(name),
            Status.INACTIVE,
            retirement=retirement,
        )
    point(site.client(ADA), "baseline", FIRST)
    assert [each.id for each in past_grace(context)] == [SECOND]


def test_the_consoles_lists_show_aliases_and_what_differs(site):
    point(site.client(ADA), "production", FIRST)
    browser = site.browser(ADA)
    for path in ("/", "/mine", "/?search=production"):
        assert ">production</span>" in browser.get(path).text
    assert "max_output_tokens 8" in browser.get("/mine").text
