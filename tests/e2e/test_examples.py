"""Every file in examples/, run as its README says. test_release_gate.py covers ci/."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.platform import paddock

EXAMPLES = Path(__file__).parents[2] / "examples"
REPO = "examples/tiny"
FIRST = "examples-tiny_v1"


def run_example(script, *args, home, stdin=None, **variables):
    return subprocess.run(
        [sys.executable, EXAMPLES / script, *args],
        env=os.environ | {"PADDOCK_HOME": str(home)} | variables,
        input=stdin,
        capture_output=True,
        text=True,
        errors="replace",
    )


@pytest.fixture(scope="module")
def submitted(platform, hub_server, tiny, tmp_path_factory):
    """Run submit_and_chat.py with a developer's key, and yield its output."""
    hub_server.publish(REPO, tiny)
    spec = yaml.safe_load((EXAMPLES / "spec.yaml").read_text())
    spec["quantization"] = "none"
    spec["generation_params"]["max_output_tokens"] = 8
    folder = tmp_path_factory.mktemp("examples")
    spec_file = folder / "spec.yaml"
    spec_file.write_text(yaml.safe_dump(spec))
    key = platform.http.post("/keys", json={"developer_uid": "examples"}).json()["key"]
    variables = {"PADDOCK_URL": platform.url, "PADDOCK_KEY": key}
    try:
        done = run_example(
            "submit_and_chat.py", REPO, "--spec", spec_file, home=folder, **variables
        )
        assert done.returncode == 0, done.stderr
        yield done.stdout
    finally:
        ids = platform.http.get("/models/").json()
        platform.tear_down(*(each for each in ids if each.startswith("examples-tiny_")))


def test_submit_and_chat_deploys_the_spec_and_prints_every_candidate(platform, submitted):
    assert submitted.startswith(f"Submitted {FIRST}\nMaren: ")
    assert submitted.count("  candidate with score ") == 4
    assert submitted.endswith(f"paddock teardown {FIRST}\n")
    record = platform.info(FIRST)
    assert record["status"] == "deployed"
    assert record["developer_uid"] == "examples"
    assert record["model_name"] == "My first submission"


def test_openai_chat_finds_the_platform_in_the_home(platform, submitted):
    done = run_example("openai_chat.py", FIRST, home=platform.home)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"{FIRST}: ")


def test_battle_records_the_vote_and_reveals_both_submissions(platform, submitted):
    second = platform.submit(REPO, quantization="none")  # It shares the first one's replica.
    assert platform.decided(second)["status"] == "deployed"
    done = run_example("battle.py", home=platform.home, stdin="b\n")
    assert done.returncode == 0, done.stderr
    assert "Recorded vote: b\n" in done.stdout
    assert set(re.findall(r"^[ab] was (\S+)$", done.stdout, re.MULTILINE)) == {FIRST, second}


def test_an_api_error_is_printed_without_a_traceback(platform):
    done = run_example("battle.py", home=platform.home, PADDOCK_KEY="wrong")
    refusal = platform.client("wrong").post("/battles", json={})
    assert done.returncode == 1
    assert done.stderr == refusal.json()["error"]["message"] + "\n"


def test_the_admin_key_of_one_home_is_not_sent_to_another_platform(platform, tmp_path):
    (tmp_path / "admin.key").write_text("secret")
    done = run_example("battle.py", home=tmp_path, PADDOCK_URL=platform.url)
    assert done.returncode == 1
    assert done.stderr.endswith("Set PADDOCK_KEY.\n")


def test_the_vote_file_is_rated(tmp_path):
    votes = EXAMPLES / "votes.csv"
    done = paddock("rate", votes, "--cluster", "conversation", "--json", home=tmp_path)
    assert done.returncode == 0, done.stderr
    assert [row["name"] for row in json.loads(done.stdout)] == ["tuned", "merged", "base"]
