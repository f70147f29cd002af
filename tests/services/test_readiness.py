"""Waiting for a replica whose runtime already gives an address and sees no problem."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from blocks.replica_client import ReplicaClient
from domain.errors import ReplicaError
from services.serving import replicas

HEALTH = {"name": "replica-1", "ready": True, "on_gpu": False, "requests": 0, "in_flight": 0}


class Loading(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.refusals -= 1
        self.send_response(503 if self.server.refusals >= 0 else 200)
        self.end_headers()
        self.wfile.write(json.dumps(HEALTH).encode())


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Loading) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def await_ready(server, monkeypatch, refusals):
    server.refusals, naps = refusals, []
    clock = SimpleNamespace(sleep=naps.append, monotonic=lambda: sum(naps))
    monkeypatch.setattr(replicas, "time", clock)
    context = SimpleNamespace(
        replica=lambda name: ReplicaClient(f"http://127.0.0.1:{server.server_port}", name, 10),
        runtime_of=lambda _: SimpleNamespace(problem=lambda _: None, output=lambda _: []),
        settings=SimpleNamespace(replica_start_timeout=10),
    )
    return replicas.await_ready(context, "replica-1", print, print)


def test_a_ready_replica_that_answers_503_is_awaited(server, monkeypatch):
    await_ready(server, monkeypatch, refusals=5)
    assert server.refusals == -1


def test_one_that_never_stops_answering_503_is_given_up_at_the_deadline(server, monkeypatch):
    with pytest.raises(ReplicaError, match="not ready after 10 s"):
        await_ready(server, monkeypatch, refusals=100)
