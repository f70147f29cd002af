"""A release through `paddock.client`, and through the CI example."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from blocks.settings import Settings
from paddock.client import ChatRequest, Client, InvalidInput, PaddockError, Unauthenticated
from tests.support.checkpoints import CHATML
from tests.support.platform import HELLO, PADDOCK
from tests.support.scripted import ROLE_TOKENS, save_scripted

CI = Path(__file__).parents[2] / "examples" / "ci"
GREETS = {None: "Hello there, friend.", "Hello there, friend.": "<|im_end|>"}
LOOPS = {None: " and so on"}


@pytest.fixture(scope="module")
def local(in_process, tiny_classifier):
    with in_process(PADDOCK_JUDGE_REPO=str(tiny_classifier)) as running:
        yield running


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def save(name, script):
        options = {"special": ROLE_TOKENS, "words": [script[None]], "template": CHATML}
        return save_scripted(tmp_path_factory.mktemp(name), script, **options)

    return {"good": save("good", GREETS), "looping": save("looping", LOOPS)}


@pytest.fixture(scope="module")
def production(local, models):
    client = Client()
    record = client.submit(
        yaml.safe_load((CI / "spec.yaml").read_text()), model_repo=str(models["good"])
    )
    return client.alias("production", client.wait(record).submission_id).submission_id


def gate(model, out):
    path = f"{Path(PADDOCK).parent}{os.pathsep}{os.environ['PATH']}"
    command = [CI / "gate.sh", model, out, "--limit", "12"]
    return subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)


def test_the_client_chats_and_compares(local, production, models, tmp_path):
    client = Client(url=local.url, key=(local.home / "admin.key").read_text())
    requests = ["Hi", [{"role": "user", "content": "Hi"}], ChatRequest(**HELLO)]
    replies = [client.chat("production", each, memory="A keeper.") for each in requests]
    assert {reply.model_output for reply in replies} == {"Hello there, friend."}
    assert all("A keeper." in reply.model_input for reply in replies)

    record = client.submit(models["looping"], formatter="chatml", evaluations=[])
    looping = client.wait(record, evaluated=True).submission_id
    rows = [{"messages": [{"role": "user", "content": f"Question {n}?"}]} for n in range(12)]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for conversations in (rows, tmp_path / "chats.jsonl"):
        result = client.compare(looping, "production", conversations)
        assert (result.a_is_worse, result.winner, len(result.exchanges)) == (True, production, 12)
    with pytest.raises(InvalidInput, match="is empty"):
        client.compare(looping, "production", [])


def test_waiting_raises_the_cause_or_times_out(local, production, tmp_path):
    client = Client(Settings.load())
    with pytest.raises(PaddockError, match="inspect failed"):
        client.wait(client.submit({"model_repo": str(tmp_path)}))
    with local.ledger.locks.hold("machine", "a test"):
        client.act("production", "evaluate")
        with pytest.raises(PaddockError, match="not ready after 0 s"):
            client.wait("production", evaluated=True, timeout=0)
    assert client.wait("production", evaluated=True).family_friendly is not None


def test_the_homes_admin_key_goes_to_no_other_url(local):
    with pytest.raises(Unauthenticated, match="There is no key"):
        Client(url=f"{local.url}/other")


def test_importing_the_client_loads_neither_torch_nor_prefect():
    code = "import sys, paddock.client; print({'torch', 'prefect'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.slow
def test_the_gate_ships_only_a_model_that_is_not_worse(local, production, models, tmp_path):
    client = Client()
    refused = gate(models["looping"], tmp_path / "worse")
    assert refused.returncode == 3, refused.stderr
    assert {path.name for path in (tmp_path / "worse").iterdir()} == {
        "report.html",
        "comparison.json",
    }
    assert client.info("production").submission_id == production
    assert client.records()[0].status == "inactive"

    shipped = gate(models["good"], tmp_path / "same")
    assert shipped.returncode == 0, shipped.stderr
    new = client.info("production")
    assert (new.submission_id, new.status) == (client.records()[0].submission_id, "deployed")
    assert new.submission_id in (tmp_path / "same/package/README.md").read_text()
    assert {run.flow for run in new.runs} == {"deploy"}
