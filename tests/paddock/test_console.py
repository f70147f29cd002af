"""The console's pages and access checks, on a real ledger, without a browser."""

import re
from html import unescape

import pytest

from domain.chat.formatter import PRESETS, Formatter
from domain.evaluation.judging import Ruling, judge_board_name
from domain.submission.lifecycle import Failure, Status
from domain.submission.spec import Spec
from domain.submission.submission import ADMIN, Developer
from paddock.console import spec_form
from services.context import Context
from services.submissions import actions
from tests.support.console import ANN, MARKUP, browser, deployed, listed, post, rate
from tests.support.ledger import move, submit


def test_markup_is_escaped_on_every_page(context):
    ledger = context.ledger
    template = {"response_template": MARKUP.replace("{{7*7}}", "")}
    a = deployed(
        context, MARKUP, formatter=template, generation_params={"stopping_words": [MARKUP]}
    )
    b = deployed(context, "Plain")
    failure = Failure(stage=MARKUP, cause=MARKUP, remedy=f"`{MARKUP}`")
    failed = move(ledger, submit(ledger, ANN), Status.FAILED, failure=failure).id
    rate(context, (a, b), (b, a), (a, f"outsider {MARKUP}"))
    ledger.judge_runs.save_ruling(
        MARKUP, Ruling(conversation="c", a=a, b=b, forward="a", backward="a")
    )
    rate(context, (a, b), board=judge_board_name(MARKUP))

    ann = browser(context, ANN)
    paths = ["/", "/judged", "/mine", f"/s/{a}", f"/s/{b}", f"/s/{failed}", f"/submit?again={a}"]
    pages = [ann.get(path) for path in paths]
    pages += [
        ann.get(path, params={"search": MARKUP, "size": MARKUP, "next": f"/x{MARKUP}"})
        for path in ("/", "/sign-in")
    ]
    pages += [
        ann.get("/s/<blink>"),
        post(browser(context, ADMIN), "/voters", source=f"voter:{MARKUP}", decision="voided"),
        post(ann, f"/submit?again={a}", **dict.fromkeys(spec_form.fields_of(None), MARKUP)),
    ]
    for page in pages:
        assert page.status_code < 500
        assert "<blink" not in page.text, page.url
        assert "&lt;blink" in page.text, page.url
        assert "default-src 'self'" in page.headers["Content-Security-Policy"]


def test_the_leaderboard_sorts_filters_shows_ties_and_explains_the_ineligible(context):
    best = deployed(context, "Best", speed=1)
    close = deployed(context, "Close 100%", speed=3)
    long = deployed(context, "Long", speed=2, generation_params={"max_output_tokens": 99})
    weak = deployed(context, "Weak", speed=4)
    submit(context.ledger, model_name="New")
    wins = [(best, close)] * 21 + [(close, best)] * 20
    wins += [(best, long)] * 10 + [(long, best)] * 9
    wins += [(best, weak)] * 60 + [(weak, best)] * 3
    rate(context, *wins, ineligible=[long])

    anyone = browser(context)
    assert listed(anyone) == ["Best", "Close 100%", "Long", "Weak", "New"]
    assert listed(anyone, "sort=throughput") == ["Weak", "Close 100%", "Long", "Best", "New"]
    assert listed(anyone, "sort=throughput&reverse=True")[:2] == ["Best", "Long"]
    assert listed(anyone, "search=%25&size=") == listed(anyone, "search=CLOSE") == ["Close 100%"]
    assert listed(anyone, "status=pending") == listed(anyone, "developer_uid=admin") == ["New"]
    html = anyone.get("/").text
    ranks = re.findall(r'<td class="place">(?:<span[^>]*>)?([^<]+)', html)
    assert ranks == ["=1", "=1", "\N{EN DASH}", "3", "\N{EN DASH}"]
    assert "only replies limited to 64 tokens" in html
    assert html.count(f'<a href="/s/{best}" tabindex="-1"><title>Best</title>') == 2
    assert "should be a size such as" in anyone.get("/?size=huge").text
    assert "60\N{EN DASH}0\N{EN DASH}3" in anyone.get(f"/s/{best}").text


def test_only_its_developer_sees_a_submissions_log_and_flagged_replies_or_acts_on_it(context):
    name = deployed(context, "Hers")
    ann = browser(context, ANN)
    eve = browser(context, Developer(uid="eve"))
    anyone = browser(context)
    for client in (ann, eve, anyone):
        html = client.get(f"/s/{name}").text
        for private in ("logged &#34;", "rude &#34;", "Tear down"):
            assert (private in html) == (client is ann), private
    for path in (f"/s/{name}/play", f"/s/{name}/preferences", f"/submit?again={name}"):
        assert (ann.get(path).status_code, eve.get(path).status_code) == (200, 403)
        assert anyone.get(path).url.path == "/sign-in"
    for path in (f"/s/{name}/do/teardown", f"/s/{name}/play", f"/s/{name}/play/thumbs"):
        assert (post(eve, path).status_code, post(anyone, path).url.path) == (403, "/sign-in")
    assert context.ledger.submissions.get(name).status is Status.DEPLOYED


def test_forms_need_the_csrf_token_and_the_api_ignores_cookies(context):
    name = deployed(context, "Hers")
    ann = browser(context, ANN)
    other_token = re.search(r'name="csrf" value="(\w+)"', browser(context).get("/sign-in").text)[1]
    for form in ({}, {"csrf": other_token}, {"csrf": "é"}):
        assert ann.post(f"/s/{name}/do/teardown", data=form).status_code == 403
    assert ann.get(f"/models/{name}/teardown").status_code == 401
    assert context.ledger.submissions.get(name).status is Status.DEPLOYED
    assert re.search("HttpOnly.*SameSite=lax", ann.get("/").headers["Set-Cookie"])


def test_a_platform_that_is_not_public_shows_nothing_without_a_key(context):
    name = deployed(context, "Hers")
    closed = Context.configured(context.settings.model_copy(update={"public": False}))
    anyone = browser(closed)
    ann = browser(closed, ANN)
    for path in ("/", "/judged", "/arena", "/arena/with/maren", f"/s/{name}"):
        assert (anyone.get(path).url.path, ann.get(path).url.path) == ("/sign-in", path)
    assert anyone.get("/leaderboard").status_code == 401


def test_the_leaderboard_hides_failure_causes_from_other_users(context):
    failure = Failure(stage="quantize", cause="The bucket secret-bucket is full.", remedy="")
    name = move(context.ledger, submit(context.ledger), Status.FAILED, failure=failure).id
    state = context.ledger.runs.of_submission(name, "deploy")
    state.begin("run")
    state.end("run", "failed", failure)
    anyone = browser(context)
    key = {"developer_key": context.ledger.api_keys.create(ANN).key}
    for path in ("/", f"/s/{name}", "/leaderboard", "/latest_leaderboard"):
        text = anyone.get(path).text
        assert name in text
        assert "secret-bucket" not in text
    assert "secret-bucket" not in anyone.get("/leaderboard", headers=key).text
    admin = {"developer_key": context.ledger.api_keys.create(ADMIN).key}
    assert "secret-bucket" in anyone.get("/leaderboard", headers=admin).text
    assert anyone.get("/leaderboard", headers={"developer_key": "pk_wrong"}).status_code == 401


def test_form_errors_appear_beside_their_fields_and_input_is_kept(context):
    typed = {
        "model_repo": "a/b",
        "top_p": "2",
        "best_of": "many",
        "formatter": "custom",
        "bot_template": "{mesage}",
    }
    ann = browser(context, ANN)
    page = post(ann, "/submit", **spec_form.fields_of(None) | typed)
    errors = dict(
        re.findall(r'id="(\w+)-hint" data-live>\s*<span class="problem">([^<]+)', page.text)
    )
    assert (page.status_code, errors.keys()) == (422, {"top_p", "best_of", "bot_template"})
    assert "did you mean 'message'" in unescape(errors["bot_template"])
    assert 'value="many"' in page.text
    folder = post(ann, "/submit", **spec_form.fields_of(None) | {"model_repo": "/etc"})
    assert re.search(
        r'model_repo-hint" data-live>\s*<span class="problem">Only an admin', folder.text
    )
    assert context.ledger.submissions.owners() == {}


@pytest.mark.parametrize(
    "formatter", ["chat_template", "llama3", Formatter(user_template="\\n\t{message}\r\n ")]
)
def test_a_spec_round_trips_through_the_form(formatter):
    params = {"stopping_words": ["\n", "\\n", " a "], "temperature": 0.123456789}
    params |= {"thinking": True, "logit_bias": {7: -5}, "dry_sequence_breakers": ["\n", '"']}
    spec = Spec(model_repo="a/b", revision="v1", formatter=formatter, generation_params=params)
    assert spec_form.read(spec_form.fields_of(spec)) == (spec, {})


def test_the_form_has_an_input_for_every_field_so_that_a_resubmission_loses_none(context):
    page = browser(context, ANN).get("/submit").text
    assert set(spec_form.SAMPLING_FIELDS) <= set(re.findall(r'name="(\w+)"', page))


def test_the_form_refuses_a_broken_placeholder(context):
    typed = {"model_repo": "a/b", "prompt_template": "{ prompt }"}
    page = post(browser(context, ANN), "/submit", **spec_form.fields_of(None) | typed)
    assert page.status_code == 422
    assert "'{ prompt }' is not a placeholder" in unescape(page.text)


def test_the_form_recognizes_a_preset_by_its_templates():
    spec = Spec(model_repo="a/b", formatter=PRESETS["chatml"])
    assert spec_form.fields_of(spec)["formatter"] == "chatml"


def test_a_resubmission_keeps_edited_templates_and_drops_the_old_repos_revision(
    context, monkeypatch
):
    def submit_unchecked(_, spec, developer, idempotency_key):
        return context.ledger.submissions.create(spec, developer)

    monkeypatch.setattr(actions, "submit", submit_unchecked)
    old = submit(context.ledger, ANN, revision="v1")
    typed = {"model_repo": "https://huggingface.co/c/d/tree/dev", "bot_template": "Mine {message}"}
    post(browser(context, ANN), f"/submit?again={old.id}", **spec_form.fields_of(old.spec) | typed)
    new = context.ledger.submissions.get("c-d_v1").spec
    assert (new.revision, new.formatter.bot_template) == ("dev", "Mine {message}")


def test_a_submissions_page_shows_the_samplers_that_it_sets(context):
    params = {"logit_bias": {7: -5}, "dry_sequence_breakers": ["\t"], "thinking": True}
    name = submit(context.ledger, ANN, generation_params=params).id
    page = browser(context, ANN).get(f"/s/{name}").text
    assert all(shown in page for shown in ("{7: -5.0}", "<code>\\t</code>", "<dt>thinking</dt>"))
    assert "xtc_threshold" not in page


def test_empty_states_say_what_to_do(context):
    ann = browser(context, ANN)
    advice = {
        "/": "Submit two models",
        "/judged": "paddock judge",
        "/mine": "No submissions yet",
        "/kept": "arena_model = true",
    }
    for path, expected in advice.items():
        assert expected in ann.get(path).text
    assert "no page at this address" in ann.get("/nowhere", headers={"Accept": "text/html"}).text


def test_the_api_reference_describes_every_route_and_response(context):
    ann = browser(context, ANN)
    reference = ann.get("/docs").text
    assert "//" not in re.sub(r"<code>.*?</code>", "", reference)  # It loads nothing external.
    for path, methods in ann.get("/openapi.json").json()["paths"].items():
        assert f"<code>{path}</code>" in reference
        for operation in methods.values():
            assert operation.get("description"), path
            responses = operation["responses"]
            error_schema = responses["4XX"]["content"]["application/json"]["schema"]
            assert error_schema["$ref"].endswith("/Error"), path
            if "200" in responses:
                bodies = responses["200"]["content"].values()
                assert any(body.get("schema") or body.get("itemSchema") for body in bodies), path
