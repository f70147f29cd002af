import os
import tempfile
from pathlib import Path

import pytest

from paddock import telemetry

# Before anything imports Prefect: no test may touch the user's own Prefect or Paddock.
for name in [name for name in os.environ if name.startswith(("PADDOCK_", "PREFECT_"))]:
    del os.environ[name]
_prefect_home = tempfile.TemporaryDirectory(prefix="paddock-tests-")
os.environ.update(telemetry.OFF, PREFECT_HOME=_prefect_home.name)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow tests")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--all"):
        pytest.skip("slow: runs with --all")
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def real(request):
    """Gives the folder of a real Hub model, downloaded once into the machine's Hub cache."""
    from blocks.hub import Hub
    from domain.errors import Unavailable
    from domain.source import Access

    def download(repo):
        hub = Hub(cache=Path())
        try:
            return hub.fetch_shared(repo, hub.pin(repo, None, Access()), lambda _: None)
        except Unavailable:
            if request.config.getoption("--all"):
                raise
            pytest.skip("the Hugging Face Hub cannot be reached")

    return download


@pytest.fixture(scope="session")
def smollm(real):
    return real("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def encoder(real):
    from gpu.head import Head

    return real(Head.shipped().encoder)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.support.checkpoints import save_model

    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def hub_server():
    from tests.support.hub_server import HubServer

    with HubServer() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def platform(tmp_path_factory, hub_server, encoder):
    """One real platform for the whole run. Each test tears down what it submits."""
    from tests.support.platform import Platform

    home = tmp_path_factory.mktemp("home of paddock")
    running = Platform(home, PADDOCK_HUB_ENDPOINT=hub_server.url).start()
    yield running
    running.stop()
