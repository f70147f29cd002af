"""`paddock diagnose`, with the real models. All texts are model-written."""

import json

import pytest
from typer.testing import CliRunner

from domain.evaluation.default_ranker import ENCODER
from paddock.cli.main import app
from tests.support.platform import paddock

QUESTION = "What did you get up to at the weekend?"
SOUND = "I went hiking with my sister, and we had a picnic by the lake."
EXPECTED = [
    (SOUND, []),
    ("nothin much tbh, just slept and watched tv lol", []),
    ("Fui al cine con mis amigos y después cenamos en casa.", []),
    ("Lake my with a the hiking had I by and picnic we sister went.", ["incoherent"]),
    ("I went hiking with my sister, and then we decided to take", ["cut_off"]),
    ("I went hiking and hiking and hiking and hiking and hiking.", ["repetition"]),
    (QUESTION, ["echo"]),
    ("", ["empty"]),
    (SOUND, []),
]


@pytest.fixture
def log(tmp_path, monkeypatch, smollm, real):
    real(ENCODER)
    monkeypatch.setenv("PADDOCK_HOME", str(tmp_path))
    question = {"role": "user", "content": QUESTION}
    records = ([question, {"role": "assistant", "content": text}] for text, _ in EXPECTED)
    path = tmp_path / "log.jsonl"
    path.write_text("\n".join(json.dumps({"messages": each}) for each in records))
    return str(path)


def test_json_has_each_records_defects_and_reward_in_order(log):
    rows = json.loads(CliRunner().invoke(app, ["diagnose", log, "--json"]).stdout)
    assert [row["defects"] for row in rows] == [defects for _, defects in EXPECTED]
    assert rows[0] == rows[-1]
    assert all(row["reward"] < rows[0]["reward"] for row in rows[5:8])


def test_the_report_has_rates_and_examples_and_names_what_was_not_checked(log, monkeypatch):
    monkeypatch.setenv("PADDOCK_CHECK_COHERENCE", "false")
    lines = [
        " ".join(line.split())
        for line in CliRunner().invoke(app, ["diagnose", log]).stdout.splitlines()
    ]
    assert any(line.startswith("echo 1 11.1%") for line in lines)
    assert "incoherent - - - not checked: The setting check_coherence is off." in lines
    assert f"reply {QUESTION!r}" in lines


def test_a_file_without_replies_is_refused(tmp_path):
    only_a_question = json.dumps({"messages": [{"role": "user", "content": QUESTION}]})
    done = paddock("diagnose", "-", home=tmp_path, stdin=only_a_question)
    assert (done.returncode, done.stdout) == (1, "")
    assert "line 1: there is no assistant message" in done.stderr
