"""Starts and stops the platform on one machine."""

import os
import shutil
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2
from filelock import FileLock, Timeout

from blocks.host import forkserver
from blocks.host.files import write_atomically
from blocks.host.processes import ProcessTable
from blocks.settings import Settings
from domain.errors import Conflict, PaddockError
from paddock import telemetry
from paddock.local import prefect_settings
from paddock.local.supervisor import Service

Report = Callable[[str], None]

URL_FILE = "url"
PREFECT_URL_FILE = "prefect.url"
LOCK_FILE = ".platform.lock"
TMP_FOLDER = "paddock-tmp"
RUNNER_READY = "The deployments are served."
PREFECT_PORT = 4200
START_TIMEOUT_SECONDS = 300
STOP_ORDER = ("api", "runner", "prefect", "warm")


class AlreadyRunning(Conflict): ...


@dataclass(frozen=True)
class Platform:
    url: str
    prefect_url: str
    services: list[Service]
    home: Path

    def supervise(self) -> list[str]:
        """Rotate the logs, restart any process that has died, and return the names of those."""
        for folder in ("services", "replicas"):
            ProcessTable(self.home / folder).rotate_logs()
        return [service.name for service in self.services if service.restart_if_dead()]


@contextmanager
def launch(
    settings: Settings, report: Report = lambda _: None, notice: Report = print
) -> Iterator[Platform]:
    """Run the platform inside the `with` block, and stop all of its processes on exit.

    `report` is told what the start is busy with, and `notice` what the operator should read.
    Stopping kills running flows without cleanup, so a start after Ctrl-C uses the same recovery
    as a start after a power cut: see `flows.support.lost_runs.resume_after_stop`.
    """
    from paddock.local import engine_setup  # Every client command imports this module.

    if settings.namespace:
        raise Conflict(
            "These settings are for a cluster.", "To run on one machine, unset namespace."
        )
    home = settings.home
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    table = ProcessTable(home / "services")
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(home / LOCK_FILE, timeout=0))
        except Timeout:
            engine_setup.refuse_while_installing(settings)
            raise AlreadyRunning(
                f"A platform already runs in {home}.", "To start a second one, set PADDOCK_HOME."
            ) from None
        _stop_everything(home, table)
        stack.callback(_stop_everything, home, table)
        (home / TMP_FOLDER).mkdir(exist_ok=True)
        # Each server inherits a bound socket, so two homes that start at once cannot collide.
        api = stack.enter_context(bind(settings.host, settings.port, "--port"))
        engine = engine_setup.set_up_engine(settings, report, notice)
        report("Starting Prefect and the API")
        platform = _assemble(settings, table, api, engine, stack)
        for service in platform.services:
            service.start()
        write_atomically(home / PREFECT_URL_FILE, platform.prefect_url)
        write_atomically(home / URL_FILE, platform.url)
        _wait_until(platform, lambda: RUNNER_READY in table.output("runner"))
        _wait_until(platform, lambda: answers(f"{platform.url}/health/live"))
        yield platform


def answers(url: str) -> bool:
    try:
        return httpx2.get(url, trust_env=False, timeout=5).is_success
    except httpx2.TransportError:
        return False


def _assemble(
    settings: Settings,
    table: ProcessTable,
    api: socket.socket,
    engine: dict[str, str],
    sockets: ExitStack,
) -> Platform:
    prefect = sockets.enter_context(_bind_prefect(settings))
    environment = _environment(settings, _url(prefect)) | engine
    folder = settings.home / "services"
    services = []
    python = []
    if settings.warm_starts and sys.platform == "linux":
        with suppress(OSError):  # Some file systems do not support Unix sockets.
            listener = sockets.enter_context(forkserver.listen(folder))
            environment[forkserver.FOLDER] = str(folder)
            python = forkserver.python_in(folder)
            services.append(
                Service(table, "warm", "paddock.local.forkserver", environment, listener)
            )
    services += [
        Service(table, "prefect", "paddock.local.prefect_server", environment, prefect),
        Service(table, "api", "paddock.api", environment, api),
        Service(table, "runner", "paddock.local.runner", environment, python=python),
    ]
    return Platform(_url(api), _url(prefect), services, settings.home)


def _stop_everything(home: Path, services: ProcessTable) -> None:
    for name in (URL_FILE, PREFECT_URL_FILE):
        (home / name).unlink(missing_ok=True)
    for name in STOP_ORDER:
        services.stop(name, grace=5 if name in ("api", "prefect") else 0)
    replicas = ProcessTable(home / "replicas")
    for name in replicas.names():
        replicas.stop(name, grace=0)
        replicas.remove_logs(name)
    shutil.rmtree(home / TMP_FOLDER, ignore_errors=True)


def _wait_until(platform: Platform, ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while not ready():
        for service in platform.services:
            service.check()
        if time.monotonic() > deadline:
            raise PaddockError(
                f"The platform did not start within {START_TIMEOUT_SECONDS} s.",
                f"See the logs in {platform.home / 'services'}.",
            )
        time.sleep(0.2)


def _bind_prefect(settings: Settings) -> socket.socket:
    """Loopback only: Prefect's login grants admin access and is sent unencrypted."""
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
    """The environment for child processes, without the user's own Prefect configuration."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PREFECT_", "PADDOCK_"))
    }
    no_proxy = "127.0.0.1"
    if users_no_proxy := os.getenv("no_proxy") or os.getenv("NO_PROXY"):
        no_proxy += f",{users_no_proxy}"
    return {
        **inherited,
        **settings.as_environment(),
        **telemetry.OFF,
        **prefect_settings.variables(settings.home, prefect_url),
        "no_proxy": no_proxy,
        "NO_PROXY": no_proxy,
        "TMPDIR": str(settings.home / TMP_FOLDER),
    }
