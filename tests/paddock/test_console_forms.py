"""Refused forms, as a browser without JavaScript gets them."""

import re
from html import unescape

import pytest

from domain.errors import StorageError
from domain.submission.submission import ADMIN
from paddock.console import spec_form
from services.submissions import actions
from tests.support.in_process import ADA

SPEC = spec_form.fields_of(None) | {"model_repo": "a/b", "model_name": "Typed by hand"}
ENDPOINT = {"url": "http://127.0.0.1:1/v1", "model": "Typed by hand", "api_key": "sk-secret-key"}
COMPARISON = {"a": "old-model_v1", "b": "old-model_v2", "limit": "Typed by hand"}
FORMS = {"/submit": SPEC, "/compare/new": COMPARISON, "/submit/endpoint": ENDPOINT}


def marked(response):
    pattern = r'id="(\w+)-hint" data-live>\s*<span class="problem">([^<]+)'
    return {name: unescape(text) for name, text in re.findall(pattern, response.text)}


def inputs(response):
    """The names of the hidden fields that have no value."""
    return dict.fromkeys(re.findall(r'type="hidden" name="(\w+)">', response.text), "")


@pytest.mark.parametrize("public", [True, False])
def test_every_form_outlives_its_session_and_then_shows_nothing_private(site, public):
    site = site.with_settings(public=public)
    signed_out = site.browser()
    for path, fields in FORMS.items():
        stale = signed_out.post(path, data=fields | {"csrf": "from an old cookie"})
        for response, status in ((signed_out.form(path, **fields), 401), (stale, 403)):
            assert response.status_code == status
            assert "You are signed out" in response.text
            assert 'value="Typed by hand"' in response.text
            assert not re.search("o/judge|sk-secret", response.text)
    assert "old/model" not in signed_out.form("/submit?again=old-model_v1", **SPEC).text


def test_a_stale_token_keeps_the_form_unless_another_site_posted_it(site):
    ada = site.browser(ADA)
    ours, theirs = (
        ada.post("/submit", data=SPEC | {"csrf": "old"}, headers={"Sec-Fetch-Site": source})
        for source in ("same-origin", "cross-site")
    )
    assert (ours.status_code, theirs.status_code) == (403, 403)
    assert "Send it again" in ours.text and "Typed by hand" in ours.text
    assert "Typed by hand" not in theirs.text


def test_an_internal_error_keeps_the_form_and_hides_its_cause(site, monkeypatch):
    def fail(*_):
        raise StorageError("/secret/path is full.")

    monkeypatch.setattr(actions, "submit", fail)
    response = site.browser(ADA).form("/submit", **SPEC)
    assert response.status_code == 500
    assert "ran into a problem" in response.text and "Typed by hand" in response.text
    assert "/secret" not in response.text


def test_a_dropped_token_stays_marked_until_it_is_filled_again(site):
    ada = site.browser(ADA)
    first = ada.form("/submit", **SPEC | {"hf_auth_token": "hf_secret", "top_p": "2"})
    assert marked(first).keys() == {"hf_auth_token", "top_p"}
    assert "hf_secret" not in first.text
    mended = SPEC | inputs(first)
    assert marked(ada.form("/submit/preview", **mended)).keys() == {"hf_auth_token"}
    again = ada.form("/submit", **mended | {"top_k": "x"})
    assert (marked(again).keys(), inputs(again)) == ({"hf_auth_token", "top_k"}, inputs(first))
    filled = mended | {"hf_auth_token": "hf_secret", "in_place": "true"}
    assert marked(ada.form("/submit/preview", **filled)) == {}


@pytest.mark.parametrize("choice", ["chat_template", "llama3"])
def test_a_preset_that_is_chosen_wins_over_edited_templates(choice):
    edited = SPEC | {"bot_template": "Mine {message}", "shown_formatter": "default"}
    spec, _ = spec_form.read(spec_form.with_chosen_preset(edited | {"formatter": choice}))
    assert spec.formatter == choice


def test_a_comparisons_problem_is_marked_at_its_field(site):
    ada = site.browser(ADA)
    pair = {"a": "old-model_v1", "b": "old-model_v2"}
    changes = [{"a": ""}, {"b": "old-model_v3"}, {"b": "logged"}, {"turns": "0"}]
    changes += [{"user": "old-model_v1"}, {"user": "x_v1", "turns": "2"}]
    fields = [list(marked(ada.form("/compare/new", **pair | change))) for change in changes]
    assert fields == [["a"], ["b"], ["file"], ["turns"], ["turns"], ["user"]]


def test_only_an_admin_submits_an_endpoint_and_no_secret_is_echoed(site):
    ada = site.browser(ADA)
    assert ada.get("/submit/endpoint").status_code == 403
    assert ada.form("/submit/endpoint", **ENDPOINT).status_code == 403
    assert "/submit/endpoint" not in ada.get("/submit").text

    admin = site.browser(ADMIN)
    for url in ("http://u:sk-other@h/v1", "http://h/v1?key=sk-other", "http://h/sk-secret-key/v1"):
        refused = admin.form("/submit/endpoint", **ENDPOINT | {"url": url, "concurrency": "0"})
        assert marked(refused).keys() == {"url", "api_key", "concurrency"}
        assert "sk-" not in refused.text
    for junk in ("{", "[]", '{"model": 1}', "[" * 5000, '{"a": NaN}'):
        assert "extra_body" in marked(admin.form("/submit/endpoint", **ENDPOINT, extra_body=junk))

    sent = admin.form("/submit/endpoint", **ENDPOINT, temperature="0.5", extra_body='{"a": 1}')
    submissions = site.context.ledger.submissions
    submission = submissions.get(sent.headers["Location"].removeprefix("/s/"))
    assert submissions.address(submission).key == "sk-secret-key"
    assert submission.spec.generation_params.model_fields_set == {"temperature"}
    assert submission.spec.extra_body == {"a": 1}
    assert "sk-" not in admin.get(sent.headers["Location"]).text
