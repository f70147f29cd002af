"""Which ranker a submission gets on a platform that has chosen none."""

import json

import pytest

from domain.evaluation.default_ranker import ACCURACY, ENCODER, NAME
from tests.support.hub_server import HubServer


@pytest.fixture
def mirror():
    with HubServer() as server:
        yield server
        server.shutdown()


@pytest.fixture
def local(in_process, mirror, real, tmp_path):
    """Its Hub cache is empty."""
    mirror.encoder = real(ENCODER)
    with in_process(PADDOCK_DEFAULT_REWARD_REPO="", PADDOCK_HUB_ENDPOINT=mirror.url) as running:
        running.patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        yield running


def blend(local, *members, **spec):
    done = local.cli("blend", *members, "--reward", "--spec", "-", "--json", stdin=json.dumps(spec))
    return json.loads(done.stdout)


def test_new_submissions_get_the_default_ranker_and_older_ones_keep_theirs(local, mirror, tiny):
    old = local.submit(tiny, evaluations=[])
    assert local.decided(old)["reward_model"] == "built-in"
    assert f"cannot get its own model {ENCODER}" in local.log(old)
    assert "ranks by log-probability instead" in local.log(old)

    mirror.publish(ENCODER, mirror.encoder, listed="never")
    assert local.json("rankers")["default"] == NAME
    new = local.submit(tiny, evaluations=[], params={"best_of": 4})
    assert local.decided(new)["reward_model"].startswith(f"{NAME}@")
    reply = local.chat(new).json()
    assert reply["reward_input"]
    assert reply["model_output"] in [each["text"] for each in reply["candidates"]]
    assert local.chat(old).json()["reward_input"] is None

    single = local.submit(tiny, evaluations=[], params={"best_of": 1})
    named = local.submit(tiny, evaluations=[], reward_repo="built-in")
    assert local.decided(named)["reward_model"] == "built-in"
    local.decided(single)
    assert local.chat(single).json()["reward_input"] is None
    replicas = {
        name: local.ledger.submissions.get(name).plan.replica for name in (old, new, single, named)
    }
    assert (replicas[single], replicas[named]) == (replicas[new], replicas[old])
    assert replicas[new].memory > replicas[old].memory + 90e6

    blended = blend(local, single, old, evaluations=[])
    assert blended["reward_model"].startswith(f"{NAME}@")
    assert local.chat(blended["submission_id"]).json()["reward_input"]
    refused = blend(local, new, old, reward_repo="built-in")
    assert "only if its first member does" in refused["failure"]["cause"]


def test_a_submission_that_names_the_default_ranker_fails_without_its_encoder(local, tiny):
    failure = local.decided(local.submit(tiny, reward_repo=NAME))["failure"]
    assert f"cannot get its own model {ENCODER}" in failure["cause"]
    assert "paddock fetch-models" in failure["remedy"]


def test_without_a_judge_the_default_ranker_judges_and_says_how_well(local, mirror, tiny, tmp_path):
    name = local.submit(tiny, evaluations=[], params={"best_of": 1})
    local.settled(name)
    log = [{"instruction": f"Where is house {n}?", "output": "Down the road."} for n in range(10)]
    command = ("compare", name, "logged", "--conversations", "-", "--fail-if-worse")
    failed = local.cli(*command, stdin=json.dumps(log), cwd=tmp_path)
    assert (failed.returncode, f"its own model {ENCODER}" in failed.stderr) == (1, True)

    mirror.publish(ENCODER, mirror.encoder, listed="never")
    done = local.cli(*command, stdin=json.dumps(log), cwd=tmp_path)
    assert done.returncode == 3, done.stderr
    assert f"Model-judged by {NAME}. {ACCURACY} It gave 10 verdicts.\n" in done.stdout
