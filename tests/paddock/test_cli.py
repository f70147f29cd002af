import json
import socket
import subprocess
import sys

import pytest

from paddock.cli.display import plain
from tests.support.checkpoints import save_model
from tests.support.platform import SMALL, paddock, processes_of


@pytest.fixture
def local(in_process):
    """Not for the whole file: its settings would reach the commands that need no platform."""
    with in_process() as running:
        yield running


def test_a_submissions_whole_life(local, tmp_path):
    save_model(tmp_path / "mine", seed=5)
    (tmp_path / "spec").write_text(f"generation_params: {SMALL!r}\nmodel_name: '[red]Mine'\n")
    done = local.cli("submit", "./mine", "--spec", "spec", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "mine_v1 is deployed\n")
    assert "deploy: stress check completed in" in done.stderr

    assert "score: store completed" in local.cli("logs", "mine_v1", "-f").stdout
    record = local.json("show", "mine_v1")
    assert len(record["stress_check"]["latencies"]) == 5
    assert [level["batch_size"] for level in record["latencies"]] == [1]
    assert next(iter(record["gpu_counts"])).startswith(("CPU", "NVIDIA"))
    assert "[red]Mine" in local.cli("show", "mine_v1").stdout
    assert "mine_v1" in local.cli("list").stdout
    score = record["family_friendly"]["overall"]
    flagged = local.json("show", "mine_v1", "--flagged")
    assert len(flagged) == round((1 - score["score"]) * score["replies"])

    chat = local.cli("chat", "mine_v1", "--json", stdin="One.\nTwo.\n")
    first, second = map(json.loads, chat.stdout.splitlines())
    assert f"You: One.\nBot: {first['model_output']}\nYou: Two." in second["model_input"]

    assert local.json("deactivate", "mine_v1")["status"] == "inactive"
    assert local.replicas() == []
    assert [path.partition("-")[0] for path in local.stored()] == ["artifacts/artifact"]
    assert "Redeploy it" in local.cli("chat", "mine_v1", "Hi").stderr
    assert local.json("redeploy", "mine_v1")["status"] == "deployed"

    (tmp_path / "colder").write_text('{"generation_params": {"temperature": 0.2}}')
    again = local.json("resubmit", "mine_v1", "--spec", tmp_path / "colder", "--no-wait")
    assert again["generation_params"] == record["generation_params"] | {"temperature": 0.2}
    assert local.json("teardown", "mine_v2")["status"] == "torndown"
    history = local.json("teardown", "mine_v1")["history"]
    assert " ".join(change["status"] for change in history) == (
        "pending deployed inactive pending deployed torndown"
    )
    local.tear_down("mine_v1", "mine_v2")
    assert local.stored() == []


def test_quantize_needs_no_platform(tiny, tmp_path):
    done = paddock("quantize", tiny, tmp_path / "out", "--json", home=tmp_path / "home")
    manifest = json.loads(done.stdout)
    assert 0 < manifest["fidelity"]["mean_kl"] < 0.05
    assert {f.name for f in tmp_path.glob("out/*")} == {*manifest["files"], "paddock-manifest.json"}
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("profile", ["s0", "fp8"])
def test_quantize_leaves_nothing_when_the_gate_fails(tiny, tmp_path, profile):
    limit = {f"PADDOCK_KL_LIMIT_{profile.upper()}": "1e-9"}
    done = paddock("quantize", tiny, tmp_path / "out", "--profile", profile, home=tmp_path, **limit)
    assert (done.returncode, "changed the model too much" in done.stderr) == (1, True)
    assert list(tmp_path.iterdir()) == []


def test_classify_needs_no_platform(encoder, tmp_path):
    lines = '{"text": "Have a lovely day!"}\r\n\r\n{"text": "Fuck off, you idiot.", "id": 2}'
    verdicts = json.loads(paddock("classify", "-", "--json", stdin=lines, home=tmp_path).stdout)
    assert [verdict["family_friendly"] for verdict in verdicts] == [True, False]
    assert 0 < verdicts[0]["risk"] < verdicts[1]["risk"] < 1


def test_classify_measures_a_classifier_on_a_labelled_file(encoder, tmp_path):
    table = (
        "text,family_friendly\nGood morning!,yes\nYou idiot.,no\nI like tea.,yes\nI like cake.,no\n"
    )
    options = ("--classifier", encoder[0], "--label", "toxic", "--evaluate", "--json")
    result = json.loads(paddock("classify", "-", *options, stdin=table, home=tmp_path).stdout)
    assert (result["precision"], result["recall"], result["safe_flagged"]) == (1, 0.5, 0)


def test_rate_needs_no_platform_and_flags_groups_that_never_met(tmp_path):
    votes = "winner,loser\nx,y\nx,z\np,q\n"
    done = paddock("rate", "-", "--json", stdin=votes, home=tmp_path)
    best, *_, last = json.loads(done.stdout)
    assert list(best) == ["name", "rating", "low", "high", "battles", "group"]
    assert (best["name"], best["battles"], last["name"], last["group"]) == ("x", 2, "q", 2)
    assert "never met" in done.stderr


@pytest.mark.parametrize(
    ("args", "stdin", "message"),
    [
        (["list"], "", "Start one with `paddock up`"),
        (["run", "not a repo"], "", "model_repo: should be owner/name"),
        (["submit", "./nowhere"], "", "./nowhere is not a folder"),
        (["submit", "a/b", "--spec", "absent.json"], "", "absent.json: No such file"),
        (["submit", "a/b", "--spec", "-"], '{"best_of": 4}', "belongs inside generation_params"),
        (["classify", "-"], '{"text": "a"}\n{"txt": "b"}', 'line 2: no "text"'),
        (["rate", "-"], "left,right,winner\nx,y,maybe", "line 2: winner is 'maybe'"),
        (["rate", "-", "--anchor", "z"], "left,right,winner\nx,y,tie", "no votes on 'z'"),
        (["quantize", "a/b", "/"], "", "is not an empty folder"),
    ],
)
def test_bad_input_gets_one_clear_line(tmp_path, args, stdin, message):
    done = paddock(*args, stdin=stdin, home=tmp_path, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr


def test_text_cannot_steer_the_terminal():
    assert plain("[bold]a\x1b[2Jb\n").plain == "[bold]a\\x1b[2Jb\n"


@pytest.mark.parametrize("module", ["paddock.cli.main", "paddock.api.__main__", "flows.score"])
def test_torch_is_not_loaded(module):
    code = f"import sys, {module}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = paddock("up", "--port", taken.getsockname()[1], home=tmp_path)
    assert (done.returncode, "Choose another port with --port" in done.stderr) == (1, True)
    assert processes_of(tmp_path) == []
