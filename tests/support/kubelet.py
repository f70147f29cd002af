"""A stand-in for the kubelets: it runs each bound pod's commands as local processes.

Nothing is isolated. In place of a network and of mounts, each pod gets a loopback address and a
folder for each volume, and its command and environment are rewritten to name those.
The first pod of each component starts as in a container. Later ones skip the imports.
"""

import base64
import itertools
import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.support.kserve_pod import INITIALIZER_IMAGE
from tests.support.servers import end_with_parent, free_address
from tests.support.warm_pods import WarmPods

IMAGE = "paddock:test"
CPU_IMAGE = "paddock-cpu:test"
_ENTRY_POINTS = {  # Any other image cannot be pulled.
    IMAGE: [],
    CPU_IMAGE: [],
    INITIALIZER_IMAGE: [sys.executable, str(Path(__file__).with_name("storage_initializer.py"))],
}
BACKOFF_SECONDS = 10
_INHERITED_VARIABLES = re.compile(r"HF_|SSL_|PYTHON|OMP_|LANG|TMPDIR|.*CA_BUNDLE|AWS_EC2_METADATA")


class Kubelet:
    def __init__(self, plane, folder, controller):
        self.plane = plane
        self.folder = folder
        self.pods = {}
        self.warm = WarmPods(folder / "forkserver")
        self._controller = controller
        self._stopped = threading.Event()
        self.prefect_address = free_address()  # the only Service reached by name
        self._thread = threading.Thread(target=self._sync_pods, daemon=True)
        self._thread.start()

    def close(self):
        self._stopped.set()
        self._thread.join()
        for pod in self.pods.values():
            pod.kill()
        self.warm.close()

    def running(self, component):
        return [p for p in list(self.pods.values()) if p.component == component and p.ready]

    def _sync_pods(self):
        while not self._stopped.wait(0.25):
            listed = self.plane.get("/api/v1/pods")["items"]
            self._controller.reconcile(listed)
            for found in listed:
                uid = found["metadata"]["uid"]
                if "deletionTimestamp" in found["metadata"]:
                    if uid in self.pods:
                        self.pods[uid].kill()
                    self.plane.http.delete(path_of(found), params={"gracePeriodSeconds": 0})
                elif found["spec"].get("nodeName") and uid not in self.pods:
                    self.pods[uid] = Pod(self, found, self._address_of(found))

    def _address_of(self, pod):
        if component_of(pod) == "prefect":
            return self.prefect_address
        return self._controller.address_of(pod) or free_address()


def path_of(pod):
    return "/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"])


def component_of(pod):
    return pod["metadata"].get("labels", {}).get("app.kubernetes.io/component")


class Pod:
    def __init__(self, kubelet, found, address):
        self.object = found
        self.spec = found["spec"]
        self.address = address
        self.component = component_of(found)
        self.ready = False
        self.process = None
        self._is_first = all(pod.component != self.component for pod in kubelet.pods.values())
        self.folder = kubelet.folder / f"{found['metadata']['name']}-{found['metadata']['uid'][:4]}"
        self._kubelet = kubelet
        self._plane = kubelet.plane
        self._statuses = {}
        self._killed = threading.Event()
        self._out_of_memory = False
        self.folder.mkdir(parents=True)
        threading.Thread(target=self._lifecycle, daemon=True).start()

    def kill(self):
        self._killed.set()
        self.ready = False
        self._end_processes()

    def run_out_of_memory(self):
        self._out_of_memory = True
        self._end_processes()

    def log(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("*.log")))

    def execute(self, *command):
        """Like `kubectl exec`."""
        _, environment = self._prepare(self.spec["containers"][0])
        command = self._kubelet.warm.wrap(command)
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def _lifecycle(self):
        [main] = self.spec["containers"]
        for container in (*self.spec.get("initContainers", ()), main):
            phase = "Running" if container is main else "Pending"
            if container["image"] not in _ENTRY_POINTS:
                waiting = {"reason": "ImagePullBackOff", "message": "Back-off pulling image"}
                return self._report("Pending", container, {"waiting": waiting})
            for restarts in itertools.count():
                if self._killed.is_set():
                    return None
                ended = {"terminated": self._run(container, phase)}
                failed = ended["terminated"]["exitCode"]
                if container is not main and not failed:
                    self._report(phase, container, ended)
                    break
                if self.spec["restartPolicy"] == "Never":
                    return self._report("Failed" if failed else "Succeeded", container, ended)
                backoff = {"waiting": {"reason": "CrashLoopBackOff"}}
                self._report(phase, container, backoff, lastState=ended, restartCount=restarts)
                # As in Kubernetes, an init container's first restart has no delay.
                self._killed.wait(BACKOFF_SECONDS if restarts or container is main else 0)
        return None

    def _run(self, container, phase):
        command, environment = self._prepare(container)
        if not self._is_first and container["image"] != INITIALIZER_IMAGE:
            command = self._kubelet.warm.wrap(command)
        log = self.folder / f"{container['name']}.log"
        with log.open("ab") as output:
            options = {"stdout": output, "stderr": output, "cwd": self.folder, "env": environment}
            self.process = subprocess.Popen(command, preexec_fn=end_with_parent, **options)
        self._report(phase, container, {"running": {}})
        while self.process.poll() is None:
            if self._killed.wait(0.3):
                self._end_processes()
            elif phase == "Running" and not self.ready and self._probe(container):
                self.ready = True
                self._report(phase, container, {"running": {}})
        self.ready = False
        code = self.process.returncode
        reason = "Error" if code else "Completed"
        if self._out_of_memory:
            reason = "OOMKilled"
        message = log.read_text()[-2048:] if code else ""
        return {"exitCode": 128 - code if code < 0 else code, "reason": reason, "message": message}

    def _probe(self, container):
        if probe := container.get("readinessProbe"):
            url = "http://{}:{port}{path}".format(self.address, **probe["httpGet"])
            with suppress(httpx.TransportError):
                return self._plane.http.send(httpx.Request("GET", url)).is_success
        return not probe

    def _report(self, phase, container, state, **history):
        self._statuses.setdefault(container["name"], {}).update(history, state=state)

        def status_of(each):
            status = {
                "name": each["name"],
                "image": each["image"],
                "imageID": "",
                "restartCount": 0,
            }
            status |= {"ready": self.ready, "state": {"waiting": {"reason": "PodInitializing"}}}
            return status | self._statuses.get(each["name"], {})

        changes = {
            "phase": phase,
            "conditions": [{"type": "Ready", "status": str(self.ready)}],
            "initContainerStatuses": list(map(status_of, self.spec.get("initContainers", ()))),
            "containerStatuses": list(map(status_of, self.spec["containers"])),
        }
        if not self._killed.is_set():
            self._plane.patch(f"{path_of(self.object)}/status", status=changes)

    def _prepare(self, container):
        namespace = self.object["metadata"]["namespace"]

        def read(kind, name):
            data = self._plane.get(f"/api/v1/namespaces/{namespace}/{kind}/{name}")["data"]
            if kind == "secrets":
                return {key: base64.b64decode(value).decode() for key, value in data.items()}
            return data

        variables = {}
        for source in container.get("envFrom", ()):
            [(kind, reference)] = source.items()
            variables |= read("secrets" if kind == "secretRef" else "configmaps", reference["name"])
        for variable in container.get("env", ()):
            match variable.get("valueFrom"):
                case {"secretKeyRef": {"name": name, "key": key}}:
                    variables[variable["name"]] = read("secrets", name)[key]
                case {"fieldRef": {"fieldPath": "metadata.namespace"}}:
                    variables[variable["name"]] = namespace
                case None:
                    variables[variable["name"]] = variable.get("value", "")

        replacements = {
            "0.0.0.0": self.address,
            "//prefect:": f"//{self._kubelet.prefect_address}:",
        }
        for mount in container.get("volumeMounts", ()):
            replacements[mount["mountPath"]] = str(self.mounted(mount))

        def rewrite(text):
            return re.sub(
                "|".join(map(re.escape, replacements)), lambda found: replacements[found[0]], text
            )

        environment = {
            name: os.environ[name] for name in os.environ if _INHERITED_VARIABLES.match(name)
        }
        environment |= {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HF_HOME": os.getenv("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "KUBECONFIG": str(self.folder / "kubeconfig"),
            **self._kubelet.warm.variables,
        }
        if self.spec.get("automountServiceAccountToken", True):
            account = self.spec["serviceAccountName"]
            self._plane.kubeconfig_of(namespace, account, self.folder / "kubeconfig")
        command = container.get("command") or _ENTRY_POINTS[container["image"]]
        command = [*command, *container.get("args", ())]
        return list(map(rewrite, command)), environment | {
            k: rewrite(v) for k, v in variables.items()
        }

    def mounted(self, mount):
        """The folder that stands for a volume mount. Pods share those of a claim."""
        [volume] = (each for each in self.spec["volumes"] if each["name"] == mount["name"])
        folder = self.folder / volume["name"]
        if claim := volume.get("persistentVolumeClaim"):
            folder = self._kubelet.folder / "claims" / claim["claimName"]
        folder /= mount.get("subPath", "")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _end_processes(self):
        """A fork is not the pod's child, but ends with its proxy, which has the pod's variables."""
        kubeconfig = str(self.folder / "kubeconfig")
        for process in psutil.process_iter(["environ"]):
            if (process.info["environ"] or {}).get("KUBECONFIG") == kubeconfig:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
