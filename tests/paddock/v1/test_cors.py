import pytest
from fastapi.testclient import TestClient
from pydantic import ValidationError

from blocks.settings import Settings
from tests.support.in_process import ADA, FakeReplica

PAGE = {"Origin": "https://chat.example"}
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,content-type,x-stainless-os",
}
ALLOWED = "Access-Control-Allow-Origin"
PATH = "/v1/chat/completions"
BODY = {"model": "old-model_v1", "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture
def open_site(site):
    return site.with_settings(cors_origins=[PAGE["Origin"]], max_body_mb=0.01)


def test_it_is_off_by_default(site):
    ada = site.client(ADA)
    assert ALLOWED not in ada.options(PATH, headers=PAGE | PREFLIGHT).headers
    assert ALLOWED not in ada.post(PATH, json=BODY, headers=PAGE).headers


def test_a_preflight_needs_no_key_and_allows_no_cookies(open_site):
    response = open_site.client().options(PATH, headers=PAGE | PREFLIGHT)
    assert (response.status_code, response.headers[ALLOWED]) == (200, PAGE["Origin"])
    assert "authorization" in response.headers["Access-Control-Allow-Headers"]
    assert "Access-Control-Allow-Credentials" not in response.headers


def test_other_origins_and_other_routes_stay_closed(open_site):
    ada = open_site.client(ADA)
    stranger = {"Origin": "https://other.example"}
    for response in (
        ada.options(PATH, headers=stranger | PREFLIGHT),
        ada.get("/v1/models", headers=stranger),
        ada.options("/models/submit", headers=PAGE | PREFLIGHT),
        ada.get("/submissions", headers=PAGE),
    ):
        assert ALLOWED not in response.headers


def test_a_page_can_read_replies_streams_and_every_kind_of_error(open_site, monkeypatch):
    client = TestClient(open_site.app, headers=PAGE, raise_server_exceptions=False)
    key = open_site.bearer(ADA)
    responses = [
        client.post(PATH, json=BODY, headers=key),
        client.post(PATH, json=BODY | {"stream": True}, headers=key),
        client.post(PATH, json=BODY),
        client.post(PATH, json=BODY | {"user": "u" * 20_000}, headers=key),
        client.post(PATH, json={}, headers=key),
    ]
    monkeypatch.delattr(FakeReplica, "predict")
    responses.append(client.post(PATH, json=BODY, headers=key))
    assert [each.status_code for each in responses] == [200, 200, 401, 413, 422, 500]
    assert {each.headers[ALLOWED] for each in responses} == {PAGE["Origin"]}


def test_origins_are_written_as_browsers_send_them():
    written = ["https://Chat.example/", "http://localhost:8000", "*"]
    assert Settings(cors_origins=written).cors_origins == ["https://chat.example", *written[1:]]
    for wrong in ("chat.example", "https://chat.example/page", "https://*.example"):
        with pytest.raises(ValidationError, match="an origin such as"):
            Settings(cors_origins=[wrong])
