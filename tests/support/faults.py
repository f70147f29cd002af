"""A platform to inject faults into, and the audit that follows each."""

import itertools
import json
import os
import signal
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.checkpoints import save_classifier, save_model
from tests.support.platform import Platform, classified_by, processes_of, until

_SEEDS = itertools.count(100)


class FaultPlatform(Platform):
    """One submission, the bystander, is deployed all along, and no repair may harm it."""

    def __init__(self, folder, hub_server, bucket=None, **variables):
        self._folder = folder
        self._hub = hub_server
        self._bucket = bucket
        paths = (str(Path(__file__).with_name("pausing")), os.getenv("PYTHONPATH"))
        defaults = {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PADDOCK_HUB_ENDPOINT": hub_server.url,
            **classified_by(save_classifier(folder / "classifier")),
            "PADDOCK_LEASE_SECONDS": "10",
            "PADDOCK_PROFILE_MAX_CONCURRENCY": "1",
            "PADDOCK_RECONCILE_INTERVAL": "2",
            "PADDOCK_RESTART_DELAYS": "[0.2, 0.2, 1, 1, 1]",
            "PADDOCK_SLOTS": "3",
        }
        super().__init__(folder / "home", **defaults | variables)

    @contextmanager
    def running(self):
        self.start()
        try:
            self.bystander = self.submit_new()
            self.assert_recovers(self.bystander, live=1)
            [self.bystanders_replica] = [path.stem for path in self.home.glob("replicas/*.json")]
            yield self
        finally:
            self.stop(signal.SIGTERM)
        assert processes_of(self.home) == []

    def submit_new(self):
        seed = next(_SEEDS)
        self._hub.publish(f"faults/m{seed}", save_model(self._folder / f"m{seed}", seed=seed))
        return self.submit(f"faults/m{seed}", params={"temperature": 0})

    def pause_at(self, *places):
        (self.home / "pause").mkdir(exist_ok=True)
        for place in places:
            (self.home / "pause" / place).touch()

    @contextmanager
    def paused(self):
        """Yield the flow's process once it has paused, with its `place`. Then let it go on."""
        file = self.home / "paused"
        until(file.exists)
        paused = json.loads(file.read_text())
        process = psutil.Process(paused["pid"])
        process.place = paused["place"]
        try:
            yield process
        finally:
            # After a kill, the restarted run may already be paused at its next place.
            if file.exists() and json.loads(file.read_text()) == paused:
                file.unlink()

    def processes(self, words="", but=""):
        found = psutil.process_iter(["environ", "cmdline"])
        ours = (p for p in found if (p.info["environ"] or {}).get("PADDOCK_HOME") == str(self.home))
        lines = {p: " ".join(p.info["cmdline"] or ()) for p in ours}
        return [p for p, line in lines.items() if words in line and not (but and but in line)]

    def kill(self, words, but=""):
        targets = self.processes(words, but)
        assert targets
        for process in targets:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        until(lambda: not set(targets) & set(self.processes()))

    def cut_the_power(self):
        self.stop(signal.SIGKILL)
        for process in self.processes():  # so that none sees another die
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        while processes_of(self.home):
            with suppress(AssertionError):
                self.kill("")

    def assert_recovers(self, name, live=2):
        info = self.settled(name, seconds=300)
        outcomes = {run["flow"]: run["outcome"] for run in info["runs"]}
        assert info["status"] == "deployed", self.log(name)
        assert outcomes["profile"] == outcomes["score"] == "completed", self.log(name)
        assert [change["status"] for change in info["history"]] == ["pending", "deployed"]
        assert info["latencies"]
        assert (info["family_friendly"]["samples"], info["family_friendly"]["failed"]) == (8, 0)
        self.assert_no_orphan(live)
        self.await_answer(name)

    def assert_gone(self, name):
        assert self.settled(name, seconds=300)["status"] == "torndown"
        self.assert_no_orphan(live=1)
        self.await_answer(self.bystander)

    def assert_no_orphan(self, live):
        """Each live submission has a model of its own, so it accounts for one of each."""
        kinds = ("artifact", "manifest", "source", "replica entry", "replica", "awake slot")
        expected = dict.fromkeys(kinds, live)
        deadline = time.monotonic() + 120
        while (found := self._audit()) != expected and time.monotonic() < deadline:
            time.sleep(0.5)
        assert found == expected

    def _audit(self):
        board = self.http.get("/slots").json()
        files = self._bucket() if self._bucket else map(str, self.home.glob("artifacts/*/*"))
        stored = [Path(name) for name in files]
        waiting = {"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}}
        runs = self.prefect.post("/flow_runs/filter", json={"flow_runs": waiting}).json()
        records = self.http.get("/submissions", params={"limit": 3}).json()
        servers = [line for line in processes_of(self.home) if "gpu.server" in line]
        return dict(
            Counter(
                [
                    *("artifact" for _ in {path.parent for path in stored}),
                    *("manifest" for path in stored if path.name == "paddock-manifest.json"),
                    *("source" for _ in self.home.glob("sources/*")),
                    *("build folder" for _ in self.home.glob("building/*")),
                    *("replica entry" for _ in self.home.glob("replicas/*.json")),
                    *("replica" if "--name replica-" in line else line for line in servers),
                    *(f"{each['occupant']} slot" for each in board["holders"]),
                    *("waiter" for _ in board["waiters"]),
                    *(f"run {r['name']}" for r in runs if "submission_id" in r["parameters"]),
                    *(
                        f"stage {stage['name']}"
                        for record in records
                        for stage in record["stages"]
                        if stage["outcome"] == "running"
                    ),
                ]
            )
        )
