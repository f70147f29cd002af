"""Runs a pod's command in a fork of a process that has done the imports, which saves ten seconds.

`python -m tests.support.warm_pods serve FD` is the server, and `... run COMMAND...` a fork's entry.
"""

import os
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
from importlib import import_module, reload

from blocks.host import forkserver
from tests.support.servers import ROOT, end_with_parent

MODULE = "tests.support.warm_pods"
CLUSTER_MODULES = ("blocks.s3", "blocks.kubernetes.kserve", "paddock.cluster.workers", "psycopg")
_PYTHON = "WARM_PODS_PYTHON"  # the variable with the path of a `python` that forks too


class WarmPods:
    def __init__(self, folder):
        self._prefix = [*forkserver.python_in(folder), "-m", MODULE, "run"]
        with forkserver.listen(folder) as listener:
            python = folder / "python"
            python.write_text(f'#!/bin/sh\nexec {shlex.join(self._prefix)} python "$@"\n')
            python.chmod(0o700)
            self.variables = {_PYTHON: str(python)}
            self._server = subprocess.Popen(
                [sys.executable, "-m", MODULE, "serve", str(listener.fileno())],
                cwd=ROOT,
                pass_fds=[listener.fileno()],
                preexec_fn=end_with_parent,
            )

    def wrap(self, command):
        return [*self._prefix, *command]

    def close(self):
        self._server.kill()
        self._server.wait()


def serve(descriptor):
    from blocks.host.forkserver.server import serve
    from paddock.local.forkserver import preload

    def preload_all():
        preload()
        for module in (*CLUSTER_MODULES, "paddock.cli.main", "prefect.cli"):
            import_module(module)

    serve(socket.socket(fileno=int(descriptor)), preload_all)


def run(program, *arguments):
    import prefect.context
    from huggingface_hub import constants
    from kubernetes.config import kube_config
    from kubernetes_asyncio.config import kube_config as async_kube_config

    # These read the environment when they were imported, and the pod has another.
    prefect.context.GLOBAL_SETTINGS_CONTEXT = prefect.context.root_settings_context()
    reload(constants)
    for module in (kube_config, async_kube_config):
        module.KUBE_CONFIG_DEFAULT_LOCATION = os.environ["KUBECONFIG"]

    sys.executable = os.environ[_PYTHON]  # Prefect and `profile` each start a child with it.
    if program == "python":
        sys.argv = list(arguments[arguments.index("-m") + 1 :])
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [program, *arguments]
        runpy.run_path(shutil.which(program), run_name="__main__")


if __name__ == "__main__":
    {"serve": serve, "run": run}[sys.argv[1]](*sys.argv[2:])
