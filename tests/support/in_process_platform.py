"""The platform in this process: the real API, flows, ledger and replicas, without Prefect.

It has the methods of `Platform`, and starts in a second instead of twenty.
"""

import io
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, chdir, contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest
import uvicorn

from blocks.host import forkserver
from blocks.ledger.sql.database import connect
from domain.errors import PaddockError
from flows.support.lost_runs import resume_after_stop
from flows.support.watcher import Watcher
from paddock.api.__main__ import ensure_admin_key
from paddock.api.app import create_app
from paddock.cli.main import main
from paddock.local.launcher import URL_FILE
from services.context import Context
from services.runs.run import ActiveRun
from tests.support.platform import Platform, until
from tests.support.prefect_stand_in import Killed, StandInPrefect
from tests.support.servers import end_with_parent

FAST_POLLING = (
    "blocks.ledger.leases.POLL_SECONDS",
    "flows.support.builds.POLL_SECONDS",
    "services.serving.replicas.POLL_SECONDS",
    "services.runs.run.REPORT_SECONDS",
)


@contextmanager
def running_forkserver(folder):
    """Paddock's own, so that a replica starts without importing torch."""
    with forkserver.listen(folder) as listener:
        command = [sys.executable, "-m", "paddock.local.forkserver", str(listener.fileno())]
        process = subprocess.Popen(
            command, pass_fds=[listener.fileno()], preexec_fn=end_with_parent
        )
    try:
        yield folder
    finally:
        process.kill()
        process.wait()


class InProcessPlatform(Platform):
    def start(self):
        self._exit = ExitStack()
        self.patch = self._exit.enter_context(pytest.MonkeyPatch.context())
        self.home.mkdir(parents=True, exist_ok=True)
        for name, value in (self.variables | {"PADDOCK_HOME": str(self.home)}).items():
            self.patch.setenv(name, value)
        for constant in FAST_POLLING:
            self.patch.setattr(constant, 0.1)
        self.patch.setattr("services.serving.wake._wakes", {})
        self.patch.setattr("services.serving.traffic._unresponsive", {})
        _make_model_loading_thread_safe(self.patch)
        self._install_stage_hooks()
        self.process = psutil.Process()
        self.prefect = StandInPrefect(self.patch)
        self.context = Context.load()
        self.ledger = self.context.ledger
        self.ledger.migrate()
        ensure_admin_key(self.context)
        self._serve_api()
        self.http = self.client((self.home / "admin.key").read_text())
        resume_after_stop(self.context)
        self._watch()
        return self

    def stop(self):
        def kill(_):
            raise Killed

        self.prefect.stopped.set()
        self.patch.setattr(ActiveRun, "requesters", kill)
        for thread in self.prefect.threads:
            thread.join()
        for name in self.context.runtime.names():
            self.context.runtime.stop(name)
        self._exit.close()
        connect(self.ledger.url.get_secret_value())._engine.dispose()

    def at(self, place, action, times=1):
        """Call `action` in the flow's thread at a place such as "before deploy: inspect"."""
        self._hooks.setdefault(place, []).extend([action] * times)

    def kill_at(self, place, times=1):
        def kill():
            raise Killed

        self.at(place, kill, times)

    def cli(self, *args, stdin="", cwd=".", **variables):
        output = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
        errors = io.StringIO()
        code = 0
        with pytest.MonkeyPatch.context() as patch, chdir(cwd):
            patch.setattr(sys, "argv", ["paddock", *map(str, args)])
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode()), "utf-8"))
            patch.setattr(sys, "stdout", output)
            patch.setattr(sys, "stderr", errors)
            for name, value in variables.items():
                patch.setenv(name, value)
            try:
                main()
            except SystemExit as ended:
                code = ended.code
        stdout = output.buffer.getvalue().decode()
        return subprocess.CompletedProcess(args, code, stdout, errors.getvalue())

    def flow_runs(self, name):
        runs = [run for run in list(self.prefect.runs.values()) if name in run.tags]
        return [{"name": run.name, "state_type": run.state.type.value} for run in runs]

    def start_by_hand(self, flow, **parameters):
        run = self.prefect.run_deployment(f"{flow}/default", parameters)
        until(lambda: run.state.is_final())
        return run.state.model_dump(mode="json")

    def _install_stage_hooks(self):
        self._hooks = {}

        def reach(place):
            if self._hooks.get(place):
                self._hooks[place].pop(0)()

        @contextmanager
        def stage(run, name, always=False, real=ActiveRun.stage):
            with real(run, name, always):
                reach(f"before {run.flow}: {name}")
                yield
                reach(f"after {run.flow}: {name}")

        self.patch.setattr(ActiveRun, "stage", stage)

    def _serve_api(self):
        listener = self._exit.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (self.home / URL_FILE).write_text(self.url)
        options = {"log_config": None, "timeout_graceful_shutdown": 1, "timeout_keep_alive": 30}
        server = uvicorn.Server(uvicorn.Config(create_app(self.context), **options))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        self._exit.callback(thread.join)
        self._exit.callback(setattr, server, "should_exit", True)

    def _watch(self):
        """As `Watcher.start` does, but in threads that can be stopped."""
        watcher = Watcher(self.context)
        settings = self.context.settings

        def repeat(check, interval):
            while not self.prefect.stopped.wait(interval):
                with suppress(PaddockError):
                    check()

        for arguments in (
            (watcher.check_reconcile, settings.reconcile_interval),
            (watcher.check_leaderboard, settings.leaderboard_interval),
        ):
            thread = threading.Thread(target=repeat, args=arguments, daemon=True)
            thread.start()
            self.prefect.threads.append(thread)


def _make_model_loading_thread_safe(patch):
    """On a platform each flow is a process. Building a model changes torch's global state."""
    from transformers import PreTrainedModel

    import gpu.preload  # noqa: F401  (transformers' lazy imports are not thread-safe either.)
    from gpu.model import architecture

    lock = threading.RLock()

    def locked(name):
        real = getattr(PreTrainedModel, name).__func__

        def build(*args, **kwargs):
            with lock:
                return real(*args, **kwargs)

        return classmethod(build)

    for name in ("from_pretrained", "_from_config"):
        patch.setattr(PreTrainedModel, name, locked(name))

    def register(hook, real=architecture.register_module_parameter_registration_hook):
        lock.acquire()
        thread = threading.current_thread()
        handle = real(lambda *args: hook(*args) if threading.current_thread() is thread else None)
        return SimpleNamespace(remove=lambda: (handle.remove(), lock.release()))

    patch.setattr(architecture, "register_module_parameter_registration_hook", register)
