"""The remote engine against a server that replays events in the format of vLLM 0.35."""

import json
import queue
import socketserver
import tempfile
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import pytest

from domain.chat.params import GenerationParams
from domain.errors import InvalidInput, ReplicaError
from gpu.engine.generation import GenerationRequest
from gpu.engine.remote import RemoteEngine

DONE = None


@pytest.fixture(scope="module")
def vllm(tiny):
    bodies, events = [], queue.Queue()

    class Replay(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(200)
            self.end_headers()
            for event in iter(events.get, DONE):
                self.wfile.write(f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")

    with (
        tempfile.TemporaryDirectory() as short,
        socketserver.UnixStreamServer(f"{short}/s", Replay) as server,
        closing(RemoteEngine(tiny, Path(short, "s"))) as engine,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield SimpleNamespace(engine=engine, bodies=bodies, send=events.put)
        server.shutdown()


def delta(text, **ending):
    return {"choices": [{"index": 0, "text": text, "logprobs": {"token_logprobs": [-1]}, **ending}]}


def start(vllm, continues=False, **params):
    pieces = queue.Queue()
    params = GenerationParams(best_of=1, **params)
    request = GenerationRequest([0], params, ["You:"], continues=continues, on_text=pieces.put)
    return vllm.engine.submit(request), pieces


@pytest.mark.parametrize(("continues", "first"), [(False, "One"), (True, " One")])
def test_pieces_arrive_while_the_server_generates_and_add_up(vllm, continues, first):
    result, pieces = start(vllm, continues)
    vllm.send(delta(" One<|im_"))
    assert pieces.get(timeout=30) == first
    vllm.send(delta("start|>\u2028two "))
    vllm.send(delta("", finish_reason="stop", stop_reason="You:"))
    vllm.send(DONE)
    [candidate] = result.result()
    assert list(pieces.queue) == ["\u2028two"]
    assert (candidate.text, candidate.tokens) == (f"{first}\u2028two", 3)


def test_the_samplers_that_vllm_has_are_sent_and_the_others_refused(vllm):
    result, _ = start(vllm, top_k=0, repetition_penalty=1.1, logit_bias={7: -5}, dry_base=2)
    vllm.send(delta("a", finish_reason="length"))
    vllm.send(DONE)
    assert result.result()[0].finish == "length"
    body = vllm.bodies[-1]
    assert (body["top_k"], body["repetition_penalty"], body["logit_bias"]) == (0, 1.1, {"7": -5})
    assert "dry_base" not in body
    with pytest.raises(InvalidInput, match="vLLM, has no DRY"):
        start(vllm, dry_multiplier=0.8)


@pytest.mark.parametrize(
    ("last", "said"),
    [
        ({"error": {"message": "Out of memory."}}, "could not generate: Out of memory"),
        (delta("", finish_reason="abort"), "before the reply was complete"),
        (delta("b"), "before the reply was complete"),
    ],
)
def test_a_stream_that_breaks_off_is_an_error(vllm, last, said):
    result, _ = start(vllm)
    for event in (delta("a"), last, DONE):
        vllm.send(event)
    with pytest.raises(ReplicaError, match=said):
        result.result()
