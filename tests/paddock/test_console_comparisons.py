"""Starting and reading comparisons in the console, on a real ledger."""

import json
import re

import pytest

from domain.evaluation.exchange import StoredReply
from domain.evaluation.judging import is_logged
from domain.submission.lifecycle import Failure
from domain.submission.submission import Developer, Outcome
from tests.support.comparisons import compared
from tests.support.in_process import ADA

NEW, OLD = "old-model_v1", "old-model_v2"
MARKUP = "\"'><blink>{{7*7}}"


def log(*replies):
    rows = [
        [{"role": "user", "content": f"Question {number}?"}, {"role": "assistant", "content": text}]
        for number, text in enumerate(replies)
    ]
    return "".join(json.dumps({"messages": row}) + "\n" for row in rows)


def start(browser, content=None, **fields):
    token = re.search(r'name="csrf" value="(\w+)"', browser.get("/compare/new").text)[1]
    file = ("", b"") if content is None else ("chats.jsonl", content.encode())
    form = {"csrf": token, "a": NEW, "b": OLD} | fields
    return browser.post("/compare/new", data=form, files={"file": file})


def latest(site):
    return site.context.ledger.judge_runs.recent(ADA)[0]


def test_the_form_starts_a_comparison_whose_page_follows_it(site):
    ada = site.browser(ADA)
    path = start(ada, limit="3", turns="2", user=OLD).headers["Location"]
    judging = latest(site)
    assert path == f"/compare/{judging.id}"
    assert (len(judging.conversations), judging.turns, judging.user) == (3, 2, OLD)
    assert f'href="{path}"' in ada.get("/compare").text

    judge_runs = site.context.ledger.judge_runs
    judge_runs.update(judging.id, outcome=Outcome.RUNNING, detail="2 of 3 replies")
    assert "2 of 3 replies" in ada.get(path).text
    assert ada.form(f"{path}/review").status_code == 409
    failure = Failure(stage="rule", cause=f"It broke {MARKUP}.", remedy="").model_dump()
    judge_runs.update(judging.id, outcome=Outcome.FAILED, failure=failure)
    for html in (ada.get(path).text, ada.get("/compare").text):
        assert "It broke" in html and "<blink>" not in html


def test_an_uploaded_log_is_a_contestant_and_its_warnings_are_shown(site):
    content = log("One.", "Two.") + '{"messages": 7}\n'
    html = start(site.browser(ADA), content, b="logged").text
    judging = latest(site)
    assert "line 3" in html and f'href="/compare/{judging.id}"' in html
    assert is_logged(judging.submissions[1])
    stored = site.context.ledger.judge_runs.replies(judging.submissions[1])
    assert sorted(reply.text for reply in stored.values()) == ["One.", "Two."]


def test_a_chat_judge_gets_the_rubric(site):
    assert 'name="rubric"' not in site.browser(ADA).get("/compare/new").text
    site = site.with_settings(judge_repo=None, judge_url="http://127.0.0.1:1", judge_model="m")
    ada = site.browser(ADA)
    assert 'name="rubric"' in ada.get("/compare/new").text
    start(ada, rubric="Be brief.")
    assert latest(site).rubric == "Be brief."


@pytest.mark.parametrize(
    ("content", "fields", "cause"),
    [
        (None, {"b": NEW}, "two different contestants"),
        (None, {"b": "logged"}, "need a chat log"),
        (None, {"b": "gone_v1"}, "gone_v1"),
        (None, {"limit": "0"}, "Limit: Should be greater"),
        (None, {"b": "old-model_v3"}, "failed"),
        ("", {}, "chats.jsonl"),
        (log("One."), {"b": "logged", "turns": "2"}, "cannot carry a conversation on"),
    ],
)
def test_a_bad_form_is_shown_again_with_the_cause(site, content, fields, cause):
    before = latest(site)
    response = start(site.browser(ADA), content, **fields)
    assert response.status_code == 422
    assert cause in re.search(r'role="alert">Nothing was started(.*?)</p>', response.text)[1]
    assert f'value="{NEW}" selected' in response.text
    assert latest(site) == before


def test_others_see_neither_my_submissions_nor_my_comparisons(site):
    eve = site.browser(Developer(uid="eve"))
    assert "No comparisons yet" in eve.get("/compare").text
    assert NEW not in eve.get("/compare").text + eve.get("/compare/new").text
    assert "belongs to another developer" in eve.form("/compare/new", a=NEW, b=OLD).text


def test_the_report_leads_to_a_review_that_its_owner_controls(site):
    judging = compared(site.context, ADA, {NEW: [f"Kind {MARKUP}"], OLD: ["Curt."]})
    ada = site.browser(ADA)
    report = ada.get(f"/compare/{judging.id}").text
    assert "Curt." in report and "<blink>" not in report
    assert "model-judged" in ada.get(f"/compare/{judging.id}/preferences").text

    path = ada.form(f"/compare/{judging.id}/review").headers["Location"]
    assert ada.form(f"/compare/{judging.id}/review").headers["Location"] == path
    assert f'href="{path}"' in ada.get("/compare").text
    link = re.search(r'class="link">([^<]+)', ada.get(path).text)[1]
    assert "Curt." in site.browser().get(link).text
    ada.form(f"{path}/target", votes_per_pair="7")
    assert "Pairs with 7 votes: 0 of 1" in ada.get(path).text
    ada.form(f"{path}/close")
    assert site.browser().get(link).status_code == 404
    assert "Reopen with a new link" in ada.get(path).text


def test_an_old_comparison_without_a_judge_does_not_blame_one(site):
    judging = compared(site.context, ADA, {NEW: ["One."], OLD: ["Two."]})
    site.context.ledger.judge_runs.update(judging.id, judge=None)
    html = site.browser(ADA).get(f"/compare/{judging.id}").text
    assert "<h1>No verdict</h1>" in html and "no usable answer" not in html


@pytest.mark.parametrize(("old_finish", "cut_off"), [(None, 0), ("stop", 1)])
def test_the_rates_count_the_token_limit_as_the_verdict_does(site, old_finish, cut_off):
    judging = compared(site.context, ADA, {NEW: ["One."], OLD: ["Two."]})
    for name, finish in ((NEW, "length"), (OLD, old_finish)):
        reply = StoredReply(text="Yes.", finish=finish, defects=())
        site.context.ledger.judge_runs.save_replies(name, {judging.conversations[0]: reply})
    result = site.client(ADA).get(f"/comparisons/{judging.id}").json()
    assert result["a"]["defects"]["any"]["count"] == cut_off
    assert f"{cut_off} of 1 for {NEW}" in result["reason"]
