"""Real platforms with tiny models, for the load test."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import torch
from harness import PADDOCK, SMALL, download, note
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from blocks.host.processes import ProcessTable
from blocks.host.secret_files import ADMIN_KEY, PREFECT_LOGIN
from blocks.settings import Settings
from domain.submission.record import Info
from paddock.client import Client
from paddock.local.launcher import PREFECT_URL_FILE, URL_FILE
from services.context import Context

PARAMS = {"max_input_tokens": 256, "max_output_tokens": 4, "best_of": 1}
HELLO = {"chat_history": [{"sender": "user", "message": "Hello there!"}]}


def tiny_checkpoints(folder: Path, number: int) -> list[Path]:
    """Each has different random weights, so each gets its own artifact and replica."""
    real = download(SMALL)
    folders = [folder / f"tiny-{n:02}" for n in range(number)]
    sizes = {"hidden_size": 72, "head_dim": 8, "intermediate_size": 128, "num_hidden_layers": 2}
    config = AutoConfig.from_pretrained(real, **sizes)
    tokenizer = AutoTokenizer.from_pretrained(real)
    for seed, each in enumerate(folders):
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(config).save_pretrained(each)
        tokenizer.save_pretrained(each)
    return folders


class Platform:
    def __init__(self, settings: Settings, launcher: psutil.Process) -> None:
        home = settings.home
        self.settings = settings
        self.launcher = launcher
        self.context = Context.configured(settings)
        self.client = Client(settings)
        self.url = (home / URL_FILE).read_text()
        self.headers = {"Authorization": f"Bearer {(home / ADMIN_KEY).read_text()}"}
        self.http = httpx.Client(base_url=self.url, headers=self.headers, timeout=900)
        user, password = (home / PREFECT_LOGIN).read_text().split(":")
        prefect = f"{(home / PREFECT_URL_FILE).read_text()}/api"
        self.prefect = httpx.Client(base_url=prefect, auth=(user, password), timeout=120)

    def processes(self) -> list[psutil.Process]:
        return [self.launcher, *self.launcher.children(recursive=True)]

    def api(self) -> list[psutil.Process]:
        entry = ProcessTable(self.settings.home / "services").running("api")
        return [psutil.Process(entry.pid)] if entry else []

    def deploy(self, folders: list[Path]) -> list[str]:
        return [info.submission_id for info in submit_and_wait(self.client, folders)[0]]

    def chat(self, name: str) -> httpx.Response:
        return self.http.post(f"/models/{name}/chat", json=HELLO)

    def battle_and_vote(self, voter: str) -> None:
        opened = self.http.post("/battles", json=HELLO | {"user_id": voter}).raise_for_status()
        path = f"/battles/{opened.json()['battle_id']}/vote"
        self.http.post(path, json={"vote": "tie"}).raise_for_status()

    def create_run(self, flow: str) -> httpx.Response:
        """Start a flow run, as the Run button in Prefect's UI does."""
        deployment = self.prefect.get(f"/deployments/name/{flow}/default").json()["id"]
        return self.prefect.post(f"/deployments/{deployment}/create_flow_run", json={})

    def await_run(self, created: httpx.Response) -> str:
        """Wait for the run to end, and return its final state."""
        while True:
            state: str = self.prefect.get(f"/flow_runs/{created.json()['id']}").json()["state_type"]
            if state not in ("SCHEDULED", "PENDING", "RUNNING"):
                return state
            time.sleep(2)


@contextmanager
def running(home: Path) -> Iterator[Platform]:
    """`paddock up` with default settings, except for shorter score and profile runs."""
    brief = {"score_samples": 8, "profile_max_concurrency": 2}
    settings = Settings.model_validate({"home": home, "port": 0, "prefect_port": 0, **brief})
    environment = os.environ | settings.as_environment()
    with subprocess.Popen([PADDOCK, "up"], env=environment, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout and process.stdout.readline(), "The platform did not start."
            yield Platform(settings, psutil.Process(process.pid))
        finally:
            process.send_signal(signal.SIGTERM)
            process.communicate()


def submit_and_wait(client: Client, folders: list[Path]) -> tuple[list[Info], float]:
    began = time.monotonic()
    specs = ({"model_repo": str(each), "generation_params": PARAMS} for each in folders)
    infos = []
    for name in [client.submit(spec).submission_id for spec in specs]:
        while not (info := client.info(name)).settled:
            time.sleep(1)
        note(f"{name} is {info.status} after {time.monotonic() - began:.0f} s")
        infos.append(info)
    return infos, time.monotonic() - began
