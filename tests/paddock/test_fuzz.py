"""No input makes the API or the console return a 5xx."""

import json
from collections import defaultdict
from copy import deepcopy

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from domain.submission.submission import ADMIN
from paddock.console import spec_form
from tests.support.in_process import ADA, CHAT

EXAMPLES = 6  # for each operation; raise it for a deeper search
PAIR = ["old-model_v1", "old-model_v2"]
CHAT_JSON = CHAT.model_dump(mode="json")
SPEC = {
    "model_repo": "o/m",
    **dict.fromkeys(("revision", "model_name", "hf_auth_token", "gpu", "quantization"), "auto"),
    "generation_params": {"temperature": 1, "top_k": 1, "stopping_words": ["w"]},
    "formatter": {"bot_template": "{message}"},
}
# Schemathesis seldom gets past validation with every field set, and only writes well-formed JSON.
BODIES = [
    ("/models/submit", SPEC),
    ("/models/submit_reward_blend", {"submissions": PAIR, "num_samples": 2, "hf_auth_token": "t"}),
    (f"/models/{PAIR[0]}/resubmit", {"model_repo": "o/m", "generation_params": {"top_k": 1}}),
    (f"/models/{PAIR[0]}/chat", CHAT_JSON | {"seed": 1}),
    (f"/feedback/{PAIR[0]}", CHAT_JSON | {"thumbs_up": True, "text": "t", "user_id": "u"}),
    ("/battles", {"message": "Hi", "user_id": "u", "conversation_id": "c"}),
    ("/judgings", {"submissions": PAIR, "conversations": [{"memory": "m"}], "limit": 1}),
    (
        "/v1/chat/completions",
        {
            "model": PAIR[0],
            "messages": [{"role": "user", "name": "n", "content": [{"type": "text", "text": "t"}]}],
            "stop": ["s"],
            "seed": 1,
            "max_tokens": 1,
            "top_p": 1,
            "stream": True,
        },
    ),
    (
        "/v1/completions",
        {
            "model": PAIR[0],
            "prompt": ["p"],
            "logit_bias": [[1, False]],
            "custom_token_bans": "2,3",
            "dry_sequence_breakers": '["a"]',
            "rep_pen": 1.1,
            "rep_pen_range": 0,
            "num_ctx": 512,
            "adaptive_target": -1,
            "unknown": 1,
        },
    ),
]
JUNK = [None, "", "\0", "\ud800", "{'a': [", 10**30, float("nan"), [[]], {"\ud800": {}}]
TEXTS = ["", "\0", "-1e999", "9" * 5000, "{[]: 1}", '{"memory": "\\ud800"}', "[" * 5000]


def test_schemathesis_finds_no_server_error(site, tiny_classifier):
    # The built-in classifier is not on the fake Hub, and may not be in this machine's cache.
    site = site.with_settings(classifier_repo=str(tiny_classifier))
    config = schemathesis.Config.from_dict({"generation": {"with-security-parameters": False}})
    schema = schemathesis.openapi.from_asgi("/openapi.json", site.app, config=config)
    keys = [site.bearer(ADA), site.bearer(ADMIN)]
    statuses = defaultdict(set)

    def fuzz(operation):
        modes = [GenerationMode.POSITIVE, GenerationMode.NEGATIVE]

        @seed(0)
        @settings(
            max_examples=EXAMPLES,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],  # Requests change the ledger, so none can be shrunk.
            suppress_health_check=list(HealthCheck),
        )
        @given(
            st.one_of([operation.as_strategy(mode) for mode in modes]),
            st.randoms(use_true_random=True),
        )
        def send(case, random):
            for name in case.path_parameters or ():
                if random.random() < 0.8:
                    case.path_parameters[name] = random.choice(site.ids[name])
            for name, real in {"model": PAIR[0], "submissions": PAIR}.items():
                if isinstance(case.body, dict) and name in case.body and random.random() < 0.8:
                    case.body[name] = real
            for key in keys:
                response = case.call(headers=key, allow_redirects=False)
                assert response.status_code < 500, response.text
                statuses[operation.label].add(response.status_code)

        send()

    def destructiveness(operation):
        """Read logs before any run is queued, and use submissions before tearing them down."""
        changes_status = operation.path.endswith(("/deactivate", "/redeploy", "/teardown"))
        return changes_status, operation.method.upper() != "GET"

    for operation in sorted(
        (each.ok() for each in schema.get_all_operations()), key=destructiveness
    ):
        fuzz(operation)
    assert not any(429 in seen or seen == {401} for seen in statuses.values())
    assert sum(200 in seen for seen in statuses.values()) > 0.6 * len(statuses), statuses


def corruptions(value):
    """Yield copies of `value`, each with one part replaced by junk."""
    yield from JUNK
    if isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(len(value)):
            for part in corruptions(value[key]):
                changed = deepcopy(value)
                changed[key] = part
                yield changed


@pytest.mark.parametrize(("path", "body"), BODIES, ids=[path for path, _ in BODIES])
def test_junk_in_any_field_of_a_good_body_is_not_a_server_error(site, path, body):
    ada = site.with_settings(max_live_submissions=10_000).client(ADA)
    assert ada.post(path, json=body).status_code == 200
    for each in map(json.dumps, corruptions(body)):
        response = ada.post(path, content=each, headers={"Content-Type": "application/json"})
        assert response.status_code < 500, each


def test_junk_in_a_file_is_not_a_server_error(site):
    admin = site.client(ADMIN)
    rows = [
        ("POST", "/votes/import", {"a": "x", "b": "y", "winner": "a", "voter": "v"}),
        ("POST", "/rankers", {"prompt": [{"content": "p"}], "chosen": "c", "rejected": "r"}),
        ("PUT", "/probes", {"messages": [{"role": "user", "content": "Hi"}], "provoking": True}),
        ("PUT", "/probes", {"name": "n", "first_mes": "Hi", "alternate_greetings": ["Ho"]}),
    ]
    for method, path, row in rows:
        for each in (*map(json.dumps, corruptions(row)), *TEXTS, b"\xff\xfe\0", 'a,"b\n'):
            assert admin.request(method, path, content=each).status_code < 500, (path, each)


def test_junk_in_the_consoles_forms_is_not_a_server_error(site):
    chat = {"conversation": CHAT.model_dump_json(), "message": "Hi"}
    character = {"name": "n", "persona": "p", "greeting": "g", "origin": "/"}
    spec = spec_form.fields_of(None) | {"model_repo": "o/m", "hf_auth_token": ""}
    forms = {
        "/arena/with": character,
        "/arena/card": {},
        "/arena/battles": chat | {"after": "", "chat": site.ids["chat_id"][0], "turn": "0"},
        "/arena/battles/{battle_id}/vote": {"vote": "a", "chat": ""},
        "/chats/{chat_id}/retry": {},
        "/chats/{chat_id}/edit": {"turn": "1"},
        "/chats/{chat_id}/delete": {},
        "/compare/new": {"a": PAIR[0], "b": PAIR[1], "limit": "1", "turns": "1", "rubric": ""},
        "/s/{submission_id}/play": chat,
        "/s/{submission_id}/play/with": character,
        "/s/{submission_id}/play/card": {},
        "/s/{submission_id}/play/thumbs": chat | {"up": "true"},
        "/s/{submission_id}/do/{action}": {},
        "/submit": {name: spec[name] for name in ("model_repo", "revision", "formatter")},
        "/submit/preview": {
            name: spec[name] for name in ("gpu", "top_k", "top_p", "stopping_words", "bot_template")
        },
        "/compare/{judging_id}/review": {},
        "/review/{token}/{number}": {"vote": "tie"},
        "/compare/reviews/{review_id}/target": {"votes_per_pair": "2"},
        "/compare/reviews/{review_id}/close": {},
        "/compare/reviews/{review_id}/reopen": {},
        "/sign-in": {"key": "k", "next": "/"},
        "/sign-out": {},
    }
    site.client(ADMIN).post("/votes/import", content="winner,loser\nx,y")
    for_admins = {
        "/submit/endpoint": {"url": "http://127.0.0.1:1/v1", "model": "m", "extra_body": "{}"},
        "/voters": {"source": "voter:v", "decision": "voided"},
        "/voters/imports": {"undo": site.context.ledger.imports.all()[0].id},
    }
    forms |= for_admins
    in_schema = site.app.openapi()["paths"]
    paths = {
        template: path
        for method, template, path in site.routes()
        if method == "POST" and template not in in_schema
    }
    assert paths.keys() == forms.keys()
    ada = site.browser(ADA)
    admin = site.browser(ADMIN)
    kinds = ("application/x-www-form-urlencoded", "multipart/form-data; boundary=x", "text/plain")
    for template, form in forms.items():
        path = paths[template]
        browser = admin if template in for_admins else ada
        for kind in kinds:
            response = browser.post(
                path, content=b"--x\r\n\xff=%ff%00&&", headers={"Content-Type": kind}
            )
            assert response.status_code in (400, 403), (path, kind)
        needs_a_key_or_file = path.endswith(("/sign-in", "/card"))
        assert browser.form(path, **form).status_code < 400 or needs_a_key_or_file, path
        for name in form or ["other"]:
            for text in TEXTS:
                response = browser.form(path, **form | {name: text})
                assert response.status_code < 500, (path, name, text)


def test_junk_in_a_pages_url_or_headers_is_not_a_server_error(site):
    ada = site.browser(ADA)
    anyone = site.browser()
    names = ("page", "size", "search", "sort", "judge", "again", "character", "token", "format")
    names += ("refused",)
    for path in ("/", "/judged", "/submit", "/sign-in", f"/s/{PAIR[0]}/play"):
        for text in TEXTS[:4]:
            for query in (names, names[1:]):
                assert ada.get(path, params=dict.fromkeys(query, text)).status_code < 500, path
    [cookie] = anyone.cookies
    for text in (b"", b"http://[", b"\xff", b'"\\000\\012"', b"9" * 5000):
        for name in ("Authorization", "Content-Length", "Content-Type"):
            anyone.headers = {name: text}
            assert anyone.form("/submit").status_code in (303, 403, 413), (name, text)
        anyone.headers = {"Referer": text}
        assert anyone.form("/submit").status_code == 303, text
        for junk in ({"Cookie": f"{cookie}=".encode() + text}, {"developer_key": text}):
            assert site.client().get("/", headers=junk).status_code < 500, junk


def test_junk_in_an_endpoints_spec_is_not_a_server_error(site):
    admin = site.client(ADMIN)
    body = {
        "url": "http://127.0.0.1/v1",
        "model": "prod",
        "api_key": "key",
        "generation_params": {"temperature": 1, "logit_bias": {"1": 1}},
        "extra_body": {"route": ["a"]},
        "price": {"input": 1, "output": 2},
    }
    name = admin.post("/models/submit_endpoint", json=body).json()["submission_id"]
    for path in ("/models/submit_endpoint", f"/models/{name}/resubmit"):
        for each in map(json.dumps, corruptions(body)):
            response = admin.post(path, content=each, headers={"Content-Type": "application/json"})
            assert response.status_code < 500, each
