"""A real llama.cpp server with an API key, as a contestant."""

import json

import httpx
import openai
import pytest

from tests.support.platform import HELLO
from tests.support.servers import Server, free_port

pytestmark = pytest.mark.cluster

KEY = "sk-llama-0123456789abcdef"
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def local(in_process, tiny_classifier):
    with in_process(PADDOCK_JUDGE_REPO=str(tiny_classifier)) as running:
        yield running


@pytest.fixture(scope="module")
def url(smollm):
    from tests.support.gguf_model import write_gguf

    with Server() as server:
        model = write_gguf(smollm, server.folder / "model.gguf")
        port = free_port()
        options = ("--host", "127.0.0.1", "--port", port, "--api-key", KEY)
        server.run("llama-server", "-m", model, "-np", 2, "-c", 2048, "-t", 1, *options)
        server.wait(lambda: httpx.get(f"http://127.0.0.1:{port}/health").is_success)
        yield f"http://127.0.0.1:{port}/v1"


@pytest.fixture(scope="module")
def production(local, url, tmp_path_factory):
    params = {"max_output_tokens": 8, "temperature": 0, "repetition_penalty": 1.05}
    spec = tmp_path_factory.mktemp("spec") / "spec.json"
    spec.write_text(json.dumps({"api_key": KEY, "generation_params": params, "concurrency": 2}))
    name = local.json("submit-endpoint", url, "--model", "smol", "--spec", spec)["submission_id"]
    local.settled(name)
    return name


def test_it_is_scored_battled_and_compared(local, production, tiny, tmp_path):
    score = local.info(production)["family_friendly"]
    assert (score["failed"], score["overall"]["replies"]) == (0, 8)

    rival = local.submit(tiny, quantization="none", evaluations=[])
    local.settled(rival)
    battle = local.http.post("/battles", json=HELLO).raise_for_status().json()
    vote = local.http.post(f"/battles/{battle['battle_id']}/vote", json={"vote": "a"}).json()
    assert {vote["submission_a"], vote["submission_b"]} == {production, rival}

    report = tmp_path / "report.html"
    done = local.cli("compare", rival, production, "--limit", 3, "--report", report)
    assert done.returncode == 0, done.stderr
    assert production in report.read_text()

    files = [report, *filter(lambda path: path.is_file(), local.home.rglob("*"))]
    assert not [path for path in files if KEY.encode() in path.read_bytes()]
    assert KEY not in done.stdout + done.stderr + json.dumps(local.info(production))


def test_its_stream_is_passed_on(local, production):
    key = (local.home / "admin.key").read_text()
    chat = openai.OpenAI(base_url=f"{local.url}/v1", api_key=key).chat.completions
    whole = chat.create(model=production, messages=FRANCE)
    *chunks, last = chat.create(
        model=production, messages=FRANCE, stream=True, stream_options={"include_usage": True}
    )
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert "Paris" in streamed
    assert (streamed, last.usage) == (whole.choices[0].message.content, whole.usage)
    assert whole.usage.prompt_tokens > whole.usage.completion_tokens > 0


def test_it_gets_a_new_turn_after_the_characters_and_rejects_too_long_a_chat(local, production):
    greeting = [{"sender": "Bot", "message": "Welcome to the inn."}]
    reply = local.chat(production, chat_history=greeting).raise_for_status().json()
    assert json.loads(reply["model_input"])[-1] == {"role": "user", "content": "[Continue.]"}
    response = local.chat(production, memory="word " * 3000)
    assert (response.status_code, "context" in response.text) == (422, True)


def test_a_wrong_key_fails_the_deploy(local, url):
    done = local.cli("submit-endpoint", url, "--model", "x", PADDOCK_ENDPOINT_KEY=f"{KEY}-wrong")
    assert done.returncode == 1
    assert "401" in done.stderr
    assert KEY not in done.stderr
