import stat

import pytest


@pytest.fixture(scope="module")
def ada(local):
    return local.developer("ada")


@pytest.fixture(scope="module")
def hers(local, ada):
    name = local.submit("ada/missing", ada)
    local.settled(name)
    return name


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({}, 422, "model_repo"),
        ([], 422, "JSON object"),
        ({"model_repo": "a/b", "generation_params": {"top_p": 2}}, 422, "generation_params.top_p"),
        ({"model_repo": "a/b", "hf_token": "hf_secret"}, 422, "did you mean 'hf_auth_token'"),
        ({"model_repo": "a/b", "gpu": "l40"}, 422, "did you mean 'l40s'"),
        ({"model_repo": "/etc"}, 403, "only an admin"),
        ({"model_repo": "a/b", "reward_repo": "/etc"}, 403, "reward_repo"),
    ],
)
def test_an_invalid_spec_is_refused_naming_the_field(ada, body, status, message):
    before = ada.get("/models/").json()
    response = ada.post("/models/submit", json=body)
    assert (response.status_code, message in response.json()["error"]["message"]) == (status, True)
    assert "hf_secret" not in response.text
    assert ada.get("/models/").json() == before


def test_every_refusal_has_the_same_shape(ada):
    broken = {"content": "{nope", "headers": {"Content-Type": "application/json"}}
    assert "not JSON" in ada.post("/models/submit", **broken).json()["error"]["message"]
    assert "no submission 'nobody_v1'" in ada.get("/models/nobody_v1").json()["error"]["message"]
    assert ada.get("/nowhere").json() == {"error": {"message": "Not Found"}}


def test_the_log_streams_and_resumes_after_a_given_line(ada, hers):
    lines = ada.get(f"/models/{hers}").json()["logs"]
    events = ada.get(f"/models/{hers}/logs", headers={"Last-Event-ID": "1"})
    assert events.headers["Content-Type"].startswith("text/event-stream")
    assert events.text.count("data: ") == len(lines) - 1 > 0


def test_a_key_is_stored_hashed_and_can_be_revoked(local):
    new = local.json("keys", "create", "temp")
    assert local.client(new["key"]).get("/models/").status_code == 200
    assert not any(new["key"].encode() in f.read_bytes() for f in local.home.glob("ledger.db*"))
    assert new["key"] not in local.cli("keys", "list").stdout

    assert local.json("keys", "revoke", new["id"])[0]["revoked"]
    refused = local.cli("list", PADDOCK_URL=local.url, PADDOCK_KEY=new["key"])
    assert (refused.returncode, "revoked" in refused.stderr) == (1, True)
    assert stat.S_IMODE((local.home / "admin.key").stat().st_mode) == 0o600
