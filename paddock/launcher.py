"""Starts and stops the platform on one machine: Prefect's server, the runner and the API."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from filelock import FileLock, Timeout

from blocks.files import write_whole
from blocks.processes import ProcessTable
from blocks.settings import Settings
from domain.errors import Conflict, PaddockError
from paddock import telemetry

URL_FILE = "url"
LOCK_FILE = ".platform.lock"
RUNNER_READY = "The deployments are served."
PREFECT_PORT = 4200
START_SECONDS = 300
SERVICES = ("api", "runner", "prefect")  # in the order in which they stop


class AlreadyRunning(Conflict): ...


@dataclass(frozen=True)
class Platform:
    url: str
    prefect_url: str
    services: ProcessTable

    def check(self) -> None:
        for name in SERVICES:
            if not self.services.running(name):
                said = self.services.output(name)
                raise PaddockError(
                    f"The platform's {name} process ended: {said[-1] if said else 'killed'}",
                    f"Its log is {self.services.log_file(name)}.",
                )


@contextmanager
def launch(settings: Settings) -> Iterator[Platform]:
    """Run the platform for the length of the block, and leave no process behind.

    Stopping kills the flows where they stand, so a start after Ctrl-C and a start after a power
    cut are the same thing: see `flows.resume`.
    """
    if settings.namespace:
        raise Conflict("These settings are a cluster's.", "For one machine, leave out namespace.")
    home = settings.home
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    services = ProcessTable(home / "services")
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(home / LOCK_FILE, timeout=0))
        except Timeout:
            raise AlreadyRunning(
                f"A platform already runs in {home}.", "For a second one, set PADDOCK_HOME."
            ) from None
        _stop_everything(home, services)
        stack.callback(_stop_everything, home, services)
        platform = _start_services(settings, services)
        write_whole(home / URL_FILE, platform.url)
        _wait(platform, lambda: RUNNER_READY in services.output("runner"))
        _wait(platform, lambda: answers(f"{platform.url}/health"))
        yield platform


def answers(url: str) -> bool:
    try:
        return httpx.get(url, trust_env=False, timeout=5).is_success
    except httpx.TransportError:
        return False


def _start_services(settings: Settings, services: ProcessTable) -> Platform:
    """Each server inherits a bound socket, so two homes that start at once cannot collide."""
    with bind(settings.host, settings.port, "--port") as api, _bind_prefect(settings) as prefect:
        platform = Platform(_url(api), _url(prefect), services)
        environment = _environment(settings, platform.prefect_url)
        for name, module, listener in (
            ("prefect", "paddock.prefect_server", prefect),
            ("api", "paddock.api", api),
        ):
            descriptor = listener.fileno()
            services.start(name, [module, str(descriptor)], environment, pass_fds=[descriptor])
        services.start("runner", ["paddock.runner"], environment)
    return platform


def _stop_everything(home: Path, services: ProcessTable) -> None:
    (home / URL_FILE).unlink(missing_ok=True)
    for name in SERVICES:
        services.stop(name, grace=0 if name == "runner" else 5)
    replicas = ProcessTable(home / "replicas")
    for name in replicas.names():
        replicas.stop(name, grace=0)
        replicas.log_file(name).unlink(missing_ok=True)


def _wait(platform: Platform, ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not ready():
        platform.check()
        if time.monotonic() > deadline:
            raise PaddockError(
                f"The platform did not start within {START_SECONDS} s.",
                f"See the logs in {platform.services.log_file('runner').parent}.",
            )
        time.sleep(0.2)


def _bind_prefect(settings: Settings) -> socket.socket:
    """Prefect has no keys of its own, so it stays on loopback."""
    if settings.prefect_port is not None:
        return bind("127.0.0.1", settings.prefect_port, "the setting prefect_port")
    try:
        return bind("127.0.0.1", PREFECT_PORT, "")
    except Conflict:
        return bind("127.0.0.1", 0, "")


def bind(host: str, port: int, option: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise Conflict(
            f"Cannot listen on {host}:{port}: {reason}.", f"Choose another port with {option}."
        ) from None


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _environment(settings: Settings, prefect_url: str) -> dict[str, str]:
    """The user's own Prefect profile must not steer this installation's."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PREFECT_", "PADDOCK_"))
    }
    no_proxy = ",".join(filter(None, ["127.0.0.1", os.getenv("no_proxy") or os.getenv("NO_PROXY")]))
    prefect = settings.home / "prefect"
    return {
        **inherited,
        **settings.as_environment(),
        **telemetry.OFF,
        "no_proxy": no_proxy,
        "NO_PROXY": no_proxy,
        "PREFECT_HOME": str(prefect),
        "PREFECT_API_URL": f"{prefect_url}/api",
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(prefect / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": prefect_url,
        "PREFECT_RUNNER_POLL_FREQUENCY": "1",
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "15",
        "PREFECT_SERVER_SERVICES_SCHEDULER_MIN_SCHEDULED_TIME": "PT1M",
        "PREFECT_SERVER_DEPLOYMENTS_CONCURRENCY_SLOT_WAIT_SECONDS": "3",
        # In memory, which is the default, a restart would leak the slots for good.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": (
            "prefect.server.concurrency.lease_storage.filesystem"
        ),
    }
