"""A real platform, started and used as a user would: through `paddock` and HTTP."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

PADDOCK = Path(sys.executable).with_name("paddock")
QUICK = {
    "PADDOCK_ENGINE": "builtin",  # With a GPU, each new home would install vLLM.
    "PADDOCK_PREFECT_PORT": "0",
    "PADDOCK_PROFILE_MAX_CONCURRENCY": "2",
    "PADDOCK_LEADERBOARD_INTERVAL": "86400",
    "PADDOCK_RECONCILE_INTERVAL": "60",
    "PADDOCK_SCORE_SAMPLES": "8",
    "PADDOCK_RETRY_DELAYS": "[0.2, 0.2]",
}
SMALL = {"max_input_tokens": 256, "max_output_tokens": 8, "best_of": 2, "stopping_words": []}
HELLO = {"chat_history": [{"sender": "user", "message": "Hello there!"}]}


def classified_by(folder):
    """The settings that score with a tiny classifier, and with no model from the Hub."""
    return {
        "PADDOCK_CLASSIFIER_REPO": str(folder),
        "PADDOCK_CLASSIFIER_LABELS": '["LABEL_0"]',
        "PADDOCK_CHECK_COHERENCE": "false",
    }


def paddock(*args, home, cwd=None, stdin=None, executable=PADDOCK, **variables):
    return subprocess.run(
        [executable, *map(str, args)],
        env=os.environ | {"PADDOCK_HOME": str(home)} | variables,
        cwd=cwd,
        input=stdin,
        capture_output=True,
        text=True,
    )


def processes_of(home):
    """The command lines of this home's processes."""
    found = psutil.process_iter(["environ", "cmdline"])
    ours = (p.info for p in found if (p.info["environ"] or {}).get("PADDOCK_HOME") == str(home))
    return [
        " ".join(info["cmdline"]) for info in ours if info["cmdline"]
    ]  # Empty if it has exited.


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.15)
    return result


class Platform:
    def __init__(self, home, **variables):
        self.home = home
        self.variables = QUICK | variables

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self):
        environment = os.environ | self.variables | {"PADDOCK_HOME": str(self.home)}
        self.process = subprocess.Popen(
            [PADDOCK, "up", "--port", "0"], env=environment, stdout=subprocess.PIPE, text=True
        )
        banner = "".join(self.process.stdout.readline() for _ in range(6))
        self.sign_in_link, self.url, _, self.prefect_url = re.findall(r"http://[^\s)]+", banner)
        self.http = self.client((self.home / "admin.key").read_text())
        login = tuple((self.home / "prefect.key").read_text().split(":"))
        self.prefect = httpx.Client(base_url=f"{self.prefect_url}/api", auth=login, timeout=60)
        return self

    def stop(self, how=signal.SIGINT):
        self.process.send_signal(how)
        self.process.communicate(timeout=60)
        return self.process.returncode

    def client(self, key):
        headers = {"Authorization": f"Bearer {key}"}
        return httpx.Client(base_url=self.url, headers=headers, timeout=120)

    def developer(self, name):
        return self.client(self.json("keys", "create", name)["key"])

    def cli(self, *args, **options):
        return paddock(*args, home=self.home, **options)

    def json(self, *args):
        done = self.cli(*args, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def submit(self, repo, client=None, params=None, **spec):
        body = {"model_repo": str(repo), "generation_params": SMALL | (params or {}), **spec}
        response = (client or self.http).post("/models/submit", json=body)
        return response.raise_for_status().json()["submission_id"]

    def info(self, name):
        return self.http.get(f"/models/{name}").raise_for_status().json()

    def log(self, name):
        return "\n".join(line["entry"] for line in self.info(name)["logs"])

    def decided(self, name):
        until(lambda: self.info(name)["status"] != "pending")
        return self.info(name)

    def settled(self, name, seconds=300):
        def outcomes():
            return {run["outcome"] for run in self.info(name)["runs"]}

        until(lambda: not outcomes() & {"queued", "running"}, seconds)
        return self.info(name)

    def in_stage(self, name, stage):
        """Wait until the stage has begun. A short one may have ended by then."""
        until(lambda: stage in [each["name"] for each in self.info(name)["stages"]])

    def chat(self, name, client=None, **fields):
        return (client or self.http).post(f"/models/{name}/chat", json=HELLO | fields)

    def tear_down(self, *names):
        for name in names:
            self.http.post(f"/models/{name}/teardown").raise_for_status()
        for name in names:
            self.settled(name)

    def replicas(self):
        return [line for line in processes_of(self.home) if "gpu.server --name replica-" in line]

    def listening_on(self, *ports):
        """The processes that listen on these ports: each proxy, and its fork."""

        def listens(process):
            with suppress(psutil.Error):
                sockets = process.net_connections()
                return any(each.status == "LISTEN" and each.laddr.port in ports for each in sockets)

        return list(filter(listens, psutil.Process(self.process.pid).children(recursive=True)))

    def replica_processes(self, name):
        """The processes of the submission's replica, which must be running."""
        [holder] = [
            h
            for h in self.http.get("/slots").json()["holders"]
            if name in h["submissions"] and h["name"].startswith("replica-")
        ]
        entry = json.loads((self.home / "replicas" / f"{holder['name']}.json").read_text())
        return self.listening_on(entry["port"])

    def await_answer(self, name):
        """A replica that has just been started may still be loading."""
        until(lambda: self.chat(name).status_code == 200, seconds=120)

    def stored(self):
        folders = ("artifacts", "sources", "building", "replicas")
        return sorted(
            str(p.relative_to(self.home)) for f in folders for p in self.home.glob(f"{f}/*")
        )

    def flow_runs(self, name):
        found = self.prefect.post(
            "/flow_runs/filter", json={"flow_runs": {"tags": {"all_": [name]}}}
        )
        return found.raise_for_status().json()

    def create_run(self, state):
        """A `submit` run that is created in this state."""
        deployment = self.prefect.get("/deployments/name/submit/default").json()["id"]
        body = {"state": state, "parameters": {"model_repo": "a/b"}}
        return self.prefect.post(f"/deployments/{deployment}/create_flow_run", json=body)

    def start_by_hand(self, flow, **parameters):
        """Start a flow as Prefect's form does, and return its final state."""
        deployment = self.prefect.get(f"/deployments/name/{flow}/default").json()["id"]
        path, body = f"/deployments/{deployment}/create_flow_run", {"parameters": parameters}
        run = self.prefect.post(path, json=body).raise_for_status().json()["id"]

        def final():
            state = self.prefect.get(f"/flow_runs/{run}").json()["state"]
            return state["type"] in ("COMPLETED", "FAILED", "CANCELLED", "CRASHED") and state

        return until(final)
