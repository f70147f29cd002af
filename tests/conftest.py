import os
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from sqlalchemy import Engine, event

import gpu  # noqa: F401  (It sets OMP_WAIT_POLICY, which must happen before torch loads.)
from paddock import telemetry

# Set before any library reads them, so no test touches the user's Paddock, Prefect, AWS or cluster.
_OWN = ("PADDOCK_", "PREFECT_", "AWS_", "KUBERNETES_")
for name in [name for name in os.environ if name.startswith(_OWN)]:
    del os.environ[name]
_prefect_home = tempfile.TemporaryDirectory(prefix="paddock-tests-")
os.environ.update(
    telemetry.OFF,
    PADDOCK_DEFAULT_REWARD_REPO="built-in",  # The default ranker's encoder would need the Hub.
    PADDOCK_ENGINE="builtin",  # On a machine with a GPU, a platform would install vLLM.
    PREFECT_HOME=_prefect_home.name,
    KUBECONFIG=f"{_prefect_home.name}/kubeconfig",
    AWS_CONFIG_FILE=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="paddock-tests",
    AWS_SECRET_ACCESS_KEY="s3-secret-password",
    HF_XET_CLIENT_RETRY_MAX_ATTEMPTS="1",
    HF_XET_CLIENT_RETRY_BASE_DELAY="10ms",
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

_used_engines = set()
event.listen(Engine, "engine_connect", lambda connection: _used_engines.add(connection.engine))


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow tests")
    parser.addoption("--vllm", action="store_true", help="also run the tests that need vLLM")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a platform or a file go to one worker, in order, and long groups first."""
    long = [
        "e2e/test_faults.py",
        "e2e/test_cluster.py",
        "e2e/test_wheel.py",
        "platform",
        "e2e/test_outages.py",
        "e2e/test_released_home.py",
    ]

    def group(item):
        if "platform" in item.fixturenames:
            return "platform"
        if item.path.stem == "test_runtimes":  # It shares the control plane.
            return "e2e/test_cluster.py"
        return str(item.path.relative_to(Path(__file__).parent))

    items.sort(key=lambda item: long.index(group(item)) if group(item) in long else len(long))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--all"):
        pytest.skip("slow: runs with --all")
    if item.get_closest_marker("cluster") and not item.config.getoption("--all"):
        pytest.skip("needs Kubernetes, S3, PostgreSQL or llama.cpp: runs with --all")
    if item.get_closest_marker("browser") and not item.config.getoption("--all"):
        pytest.skip("needs Chromium: runs with --all")
    if item.get_closest_marker("vllm") and not item.config.getoption("--vllm"):
        pytest.skip("needs vLLM: runs with --vllm")
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="module", autouse=True)
def close_idle_connections():
    """Paddock caches each database's pool. With too many open files, replicas start cold."""
    yield
    while _used_engines:
        _used_engines.pop().dispose()


@pytest.fixture(scope="session")
def real(request):
    """Returns the folder of a real Hub model, downloaded once into the machine's Hub cache."""
    from blocks.hub import Hub
    from domain.errors import Unavailable

    def download(repo):
        hub = Hub(cache=Path())
        try:
            return hub.download_model(repo, lambda _: None)
        except Unavailable:
            if request.config.getoption("--all") or request.config.getoption("--vllm"):
                raise
            pytest.skip("the Hugging Face Hub cannot be reached")

    return download


@pytest.fixture(scope="session")
def smollm(real):
    return real("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def encoder(real):
    from gpu.scoring.classifier_config import CLASSIFIERS

    return [real(reader.model.repo) for reader in CLASSIFIERS[0].encoders]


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
def tiny_classifier(tmp_path_factory):
    from tests.support.checkpoints import save_classifier

    return save_classifier(tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="session")
def platform(tmp_path_factory, hub_server, tiny, tiny_classifier):
    """One whole platform for tests/e2e to share. Each test tears down what it submits."""
    from tests.support.platform import Platform, classified_by

    variables = {
        "PADDOCK_HUB_ENDPOINT": hub_server.url,
        "PADDOCK_REWARD_BASE_REPO": str(tiny),
        "PADDOCK_REWARD_BASELINE_REPO": str(tiny),
        "PADDOCK_REWARD_MIN_VOTES": "20",
        "PADDOCK_REWARD_EPOCHS": "1",
        **classified_by(tiny_classifier),
    }
    with Platform(tmp_path_factory.mktemp("home of paddock"), **variables) as running:
        yield running


@pytest.fixture(scope="session")
def in_process(tmp_path_factory, hub_server, tiny_classifier):
    """Makes a platform in this process, for a `with` block. Arguments override its settings."""
    from blocks.host import forkserver
    from tests.support.in_process_platform import InProcessPlatform, running_forkserver
    from tests.support.platform import classified_by

    def make(home=None, **variables):
        defaults = {
            forkserver.FOLDER: str(folder),
            "PADDOCK_HUB_ENDPOINT": hub_server.url,
            "PADDOCK_PROFILE_MAX_CONCURRENCY": "1",
            "PADDOCK_RESTART_DELAYS": "[0.1, 0.1, 0.1]",
            **classified_by(tiny_classifier),
        }
        return InProcessPlatform(home or tmp_path_factory.mktemp("home"), **defaults | variables)

    with running_forkserver(tmp_path_factory.mktemp("forkserver")) as folder:
        yield make


@pytest.fixture(scope="module")
def local(in_process):
    """A platform in this process, for one test file. A process can run only one at a time."""
    with in_process() as running:
        yield running


@pytest.fixture(scope="session")
def real_vllm():
    """A folder for the PATH, with a `vllm` that serves on this CPU. A start takes a CPU-minute."""
    from tests.support.vllm_builds import installed

    return installed() / "bin"


@pytest.fixture(scope="session")
def postgres():
    from tests.support.servers import Postgres

    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def minio():
    from tests.support.servers import Minio

    with Minio() as server:
        yield server


@pytest.fixture(scope="session")
def kubelet(tmp_path_factory):
    """A real control plane, with stand-ins for its kubelets and for KServe's controller."""
    from tests.support.kserve_controller import KServeController
    from tests.support.kubelet import Kubelet
    from tests.support.servers import ControlPlane

    with ControlPlane() as plane:
        plane.add_node("cpu-node")
        folder = tmp_path_factory.mktemp("pods")
        with closing(Kubelet(plane, folder, KServeController(plane))) as running:
            yield running


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.cluster)])
def database_url(request, tmp_path):
    """Runs each test that uses it on both SQLite and PostgreSQL."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/ledger.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def ledger(database_url):
    from blocks.ledger.sql.database import connect
    from tests.support.ledger import open_ledger

    yield open_ledger(database_url)
    connect(database_url)._engine.dispose()
