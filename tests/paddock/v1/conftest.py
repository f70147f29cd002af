import pytest

from blocks.replica_client import ReplicaClient


@pytest.fixture(scope="module")
def model(local, tiny):
    """A deployed submission that ranks two candidates, and stops at a line break."""
    name = local.submit(tiny, params={"stopping_words": ["\n"]})
    assert local.settled(name)["status"] == "deployed"
    return name


@pytest.fixture
def replica_calls(monkeypatch):
    """The requests that reach replicas without streaming, each with its reply."""
    calls = []

    async def recording(client, request, predict=ReplicaClient.predict):
        reply = await predict(client, request)
        calls.append((request, reply))
        return reply

    monkeypatch.setattr(ReplicaClient, "predict", recording)
    return calls
