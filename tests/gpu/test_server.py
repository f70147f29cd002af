import http.client
import json
import queue
import socket
import threading
from concurrent.futures import Future
from contextlib import closing

import pytest
import uvicorn
from fastapi.testclient import TestClient

from domain.params import GenerationParams
from domain.probes import load_request
from gpu.engine import Engine
from gpu.replica import Replica
from gpu.reward import RewardModel
from gpu.server import create_app
from tests.support.checkpoints import save_classifier, save_model
from tests.support.platform import until

CHAT = {"memory": "Kind.", "chat_history": [{"sender": "user", "message": "Hello {bot_name}"}]}
PARAMS = {"best_of": 4, "max_output_tokens": 8, "max_input_tokens": 256, "stopping_words": []}


@pytest.fixture(scope="module")
def engine(tiny):
    with closing(Engine(tiny)) as running:
        yield running


@pytest.fixture(scope="module")
def server(engine):
    return TestClient(create_app("m", Replica(engine)))


def predict(server, **fields):
    body = {"instances": [{"conversation": CHAT, "params": PARAMS} | fields]}
    return (
        server.post("/v1/models/m:predict", json=body).raise_for_status().json()["predictions"][0]
    )


def test_it_is_ready_under_its_own_name_and_counts_requests(server):
    before = server.get("/v1/models/m").json()
    predict(server)
    assert server.get("/v1/models/m").json() == before | {"requests": before["requests"] + 1}
    assert before["ready"]
    assert server.get("/v1/models/other").status_code == 404


def test_it_formats_samples_and_returns_the_likeliest(server):
    reply = predict(server, seed=3)
    assert (
        reply["model_input"] == "Bot's Persona: Kind.\n####\n\n<START>\nYou: Hello {bot_name}\nBot:"
    )
    assert len({candidate["text"] for candidate in reply["candidates"]}) == 4
    assert reply["model_output"] == max(reply["candidates"], key=lambda c: c["score"])["text"]


def test_a_seed_repeats_the_reply(server):
    texts = [predict(server, seed=seed)["model_output"] for seed in (1, 1, 2, None, None)]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 4


def test_a_persona_longer_than_the_budget_leaves_the_newest_message(server):
    reply = predict(server, conversation=CHAT | {"memory": "A very long life story. " * 500})
    assert reply["input_tokens"] <= 256
    assert reply["model_input"].endswith("You: Hello {bot_name}\nBot:")


def test_the_prompt_leaves_room_for_the_reply_in_a_short_context(tmp_path):
    request = load_request(GenerationParams(max_input_tokens=256, max_output_tokens=32, best_of=1))
    with closing(Engine(save_model(tmp_path, "gpt2", max_position_embeddings=256))) as engine:
        reply = predict(TestClient(create_app("m", Replica(engine))), **request.model_dump())
    assert 220 <= reply["input_tokens"] <= 256 - 32


def test_a_profile_request_fills_both_limits(server):
    request = load_request(GenerationParams(max_input_tokens=512, max_output_tokens=20, best_of=3))
    reply = predict(server, **request.model_dump())
    assert 500 <= reply["input_tokens"] <= 512
    assert [candidate["tokens"] for candidate in reply["candidates"]] == [20, 20, 20]


def test_both_rankers_rank_texts_that_they_are_given(server, engine, tmp_path):
    rewarded = TestClient(create_app("m", Replica(engine, RewardModel(save_classifier(tmp_path)))))
    texts = ["Good evening.", "", "Who goes there?"]
    for each in (server, rewarded):
        reply = predict(each, texts=texts)
        scores = {candidate["text"]: candidate["score"] for candidate in reply["candidates"]}
        assert list(scores) == texts
        assert len(set(scores.values())) == 3
        assert reply["model_output"] == max(filter(None, texts), key=scores.get)
        assert (reply["reward_input"] is None) == (each is server)


def test_a_bad_request_names_the_field(server):
    body = {"instances": [{"conversation": CHAT, "params": {"best_of": 99}}]}
    response = server.post("/v1/models/m:predict", json=body)
    assert response.status_code == 422
    assert "params.best_of" in response.json()["error"]


def test_work_is_dropped_when_its_caller_leaves(engine, monkeypatch):
    taken = queue.Queue()

    def never_finish(order):
        taken.put(future := Future())
        return future

    monkeypatch.setattr(engine, "submit", never_finish)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app("m", Replica(engine)), log_level="error"))
        serving = threading.Thread(target=server.run, args=([listener],), daemon=True)
        serving.start()
        caller = http.client.HTTPConnection(*listener.getsockname())
        body = json.dumps({"instances": [{"conversation": CHAT}]})
        caller.request("POST", "/v1/models/m:predict", body, {"Content-Type": "application/json"})
        work = taken.get(timeout=60)
        assert not work.cancelled()
        caller.close()
        until(work.cancelled, seconds=60)
        server.should_exit = True
        serving.join()


def test_a_full_queue_answers_429(tiny):
    long = {"conversation": CHAT, "params": {"max_output_tokens": 512}, "full_length": True}
    with closing(Engine(tiny, max_waiting=1)) as engine:
        server = TestClient(create_app("m", Replica(engine)))
        assert (
            server.post("/v1/models/m:predict", json={"instances": [long] * 40}).status_code == 429
        )
