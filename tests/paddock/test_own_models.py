"""Paddock's own models, from a Hub that serves only some of them and lists none."""

import json
import shutil

import pytest
from filelock import FileLock

from paddock.local.launcher import LOCK_FILE
from services.evaluation.classifier_choice import prefetch_classifier
from tests.support.hub_server import HubServer
from tests.support.platform import QUICK, SMALL, paddock

SECOND_CHOICE = ("sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2")


@pytest.fixture
def mirror(tmp_path):
    with HubServer() as server:
        server.variables = {
            "PADDOCK_HUB_ENDPOINT": server.url,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
        }
        yield server
        server.shutdown()
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)


def run(tmp_path, mirror, *args, **more):
    spec = json.dumps({"generation_params": SMALL})
    variables = QUICK | mirror.variables | more
    return paddock(*args, "--json", home=tmp_path / "home", stdin=spec, **variables)


@pytest.mark.slow
def test_the_main_job_ends_with_a_score_by_the_second_choice(
    in_process, tmp_path, mirror, real, tiny
):
    served = [mirror.publish(repo, real(repo), listed="never") for repo in SECOND_CHOICE]
    mirror.publish("ada/model", tiny, listed="without revision")
    built_in = {"PADDOCK_CLASSIFIER_REPO": "", "PADDOCK_CLASSIFIER_LABELS": ""}
    with in_process(**mirror.variables, **built_in) as local, FileLock(local.home / LOCK_FILE):
        local.patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        prefetch_classifier(local.context)
        assert "model.safetensors" in served[-1].downloads
        spec = json.dumps({"generation_params": SMALL})
        done = local.cli("run", "ada/model", "--spec", "-", "--json", stdin=spec)
    assert done.returncode == 0, done.stderr
    record = json.loads(done.stdout)
    assert record["family_friendly_score"] is not None
    assert record["family_friendly"]["classifier"] == "mpnet-e5-v1"
    assert "cannot get its own model unitary/toxic-bert" in done.stderr
    assert [repo.downloads.count("model.safetensors") for repo in served] == [1, 1]


@pytest.mark.slow
def test_fetched_models_are_checked_and_then_need_no_hub(tmp_path, mirror, real):
    for repo in SECOND_CHOICE:
        mirror.publish(repo, real(repo), listed="never")
    (forged := tmp_path / "forged").mkdir()
    (forged / "config.json").write_text("{}")
    mirror.publish("unitary/toxic-bert", forged)

    def fetch():
        done = run(tmp_path, mirror, "fetch-models")
        assert done.returncode == 1
        return {row["repo"]: row["error"] for row in json.loads(done.stdout)}

    errors = fetch()
    assert [repo for repo in errors if not errors[repo]] == list(SECOND_CHOICE)
    assert "config.json does not have the expected SHA-256" in errors["unitary/toxic-bert"]

    [damaged] = tmp_path.glob("cache/*e5-small*/snapshots/*/vocab.txt")
    damaged.write_text("damaged")
    assert fetch() == errors

    offline = {"HF_HUB_OFFLINE": "1"}
    findings = json.loads(run(tmp_path, mirror, "doctor", **offline).stdout)
    assert all(each["ok"] for each in findings)
    assert "2 verified in the cache" in str(findings)
    (texts := tmp_path / "texts.jsonl").write_text('{"text": "Good morning!"}')
    assert json.loads(run(tmp_path, mirror, "classify", texts, **offline).stdout)[0]["risk"] < 0.5


@pytest.mark.slow
def test_nobody_is_blamed_for_a_repo_that_they_did_not_name(in_process, tmp_path, mirror, tiny):
    variables = mirror.variables | {"PADDOCK_DEFAULT_REWARD_REPO": "operator/gone"}
    with in_process(**variables) as local:
        failure = local.decided(local.submit(tiny))["failure"]
    assert "the platform's setting default_reward_repo" in failure["cause"]
    assert failure["remedy"].startswith("The submission is not at fault.")

    (texts := tmp_path / "texts.jsonl").write_text('{"text": "Good morning!"}')
    said = run(tmp_path, mirror, "classify", texts).stderr
    assert "its own model" in said
    assert ("paddock fetch-models" in said, "hf_auth_token" in said) == (True, False)
