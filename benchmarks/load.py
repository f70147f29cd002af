"""A crowd: many submissions at once, then many voters while the API is killed once."""

import asyncio
import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from statistics import fmean, median

import httpx
import psutil
import torch
from harness import SMALL, Samples, download, note, parser, report
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from blocks.processes import ProcessTable
from blocks.secret_files import ADMIN_KEY
from blocks.settings import Settings
from domain.lifecycle import Status
from domain.record import Info
from domain.submission import Outcome
from flows.world import World
from paddock.client import Client
from paddock.launcher import launch

PARAMS = {"max_input_tokens": 256, "max_output_tokens": 4, "best_of": 1}
_KEY = re.compile(r"(?:artifact|replica|profile)-[0-9a-f]{24}")


def tiny_checkpoints(folder: Path, number: int) -> list[Path]:
    """Random, and so each with an artifact and a replica of its own."""
    real, folders = download(SMALL), [folder / f"tiny-{n:02}" for n in range(number)]
    sizes = {"hidden_size": 72, "head_dim": 8, "intermediate_size": 128, "num_hidden_layers": 2}
    config, tokenizer = (
        AutoConfig.from_pretrained(real, **sizes),
        AutoTokenizer.from_pretrained(real),
    )
    for seed, each in enumerate(folders):
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(config).save_pretrained(each)
        tokenizer.save_pretrained(each)
    return folders


@contextmanager
def running(settings: Settings) -> Iterator[str]:
    """As `paddock up`."""
    with launch(settings) as platform:
        stopped = threading.Event()

        def supervise() -> None:
            while not stopped.wait(1):
                platform.keep_up()

        (supervisor := threading.Thread(target=supervise)).start()
        try:
            yield platform.url
        finally:
            stopped.set()
            supervisor.join()


def settle(client: Client, folders: list[Path]) -> tuple[list[Info], float]:
    began = time.monotonic()
    specs = ({"model_repo": str(each), "generation_params": PARAMS} for each in folders)
    infos = []
    for name in [client.submit(spec).submission_id for spec in specs]:
        while not (info := client.info(name)).settled:
            time.sleep(1)
        note(f"{name} is {info.status} after {time.monotonic() - began:.0f} s")
        infos.append(info)
    return infos, time.monotonic() - began


def submissions(client: Client, folders: list[Path]) -> Samples:
    """The peer is one such submission alone on the same platform, after one to warm it up."""
    settle(client, folders[:1])
    (_, alone), (infos, together) = settle(client, folders[1:2]), settle(client, folders[2:])
    infos = [client.info(each.submission_id) for each in infos]
    logs = {each.submission_id: [line.entry for line in each.logs] for each in infos}
    marks = {name: {name.partition("_")[0], *_KEY.findall(" ".join(logs[name]))} for name in logs}
    foreign = sum(
        any(mark in line for other in logs.keys() - {name} for mark in marks[other])
        for name in logs
        for line in logs[name]
    )
    unfinished = sum(
        each.status is not Status.DEPLOYED
        or any(run.outcome is not Outcome.COMPLETED for run in each.runs)
        for each in infos
    )
    return {
        "submissions": [len(infos)],
        "submissions_unfinished": [unfinished],
        "foreign_log_lines": [foreign],
        "seconds_for_all": [together],
        "gain_over_one_by_one": [alone * len(infos) / together],
    }


async def vote(http: httpx.AsyncClient, voter: int, end: float, votes: dict[str, str]) -> int:
    """Notes each vote that is acknowledged. Gives the number of repeated requests."""
    repeated = 0

    async def post(path: str, body: object) -> httpx.Response | None:
        nonlocal repeated
        while time.monotonic() < end:
            with suppress(httpx.TransportError):
                answer = await http.post(path, json=body)
                if answer.status_code not in (429, 503):
                    return answer.raise_for_status()
            repeated += 1
            await asyncio.sleep(2)
        return None

    for turn in count():
        history = [{"sender": "user", "message": f"Hello from voter {voter}, for time {turn}."}]
        if not (opened := await post("/battles", {"chat_history": history, "user_id": str(voter)})):
            break
        battle, label = opened.json()["battle_id"], "ab"[turn % 2]
        if await post(f"/battles/{battle}/vote", {"vote": label}):
            votes[battle] = label
    return repeated


async def voters(settings: Settings, url: str, number: int, seconds: float) -> Samples:
    services, votes = ProcessTable(settings.home / "services"), dict[str, str]()
    memory: list[tuple[float, float]] = []

    def api() -> list[psutil.Process]:
        entry = services.running("api")
        return [psutil.Process(entry.pid)] if entry else []

    def megabytes(processes: list[psutil.Process]) -> float:
        total = 0
        for process in processes:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss  # Forks share most of their pages.
        return total / 1e6

    async def watch() -> None:
        for tick in range(1, 41):
            await asyncio.sleep(began + tick * seconds / 40 - time.monotonic())
            family = psutil.Process().children(recursive=True)
            memory.append((megabytes(api()), await asyncio.to_thread(megabytes, family)))
            if tick == 20:
                note(f"Killing the API, after {len(votes):,} votes")
                api()[0].kill()

    headers = {"Authorization": f"Bearer {(settings.home / ADMIN_KEY).read_text()}"}
    limits, began = httpx.Limits(max_connections=None), time.monotonic()
    async with httpx.AsyncClient(base_url=url, headers=headers, limits=limits, timeout=120) as http:
        watcher = asyncio.create_task(watch())
        repeats = await asyncio.gather(
            *(vote(http, n, began + seconds, votes) for n in range(number))
        )
        await watcher

    arena = World.configured(settings).ledger.arena
    lost = sum(arena.battle(name, "admin").label != label for name, label in votes.items())
    of_api, of_all = zip(*memory, strict=True)
    return {
        "votes_acknowledged": [len(votes)],
        "votes_lost": [lost],
        "requests_repeated": [sum(repeats)],
        # The end of each of its two lives, against that life's middle.
        "api_memory_growth": [
            fmean(of_api[n + 17 : n + 20]) / fmean(of_api[n + 8 : n + 11]) for n in (0, 20)
        ],
        "platform_memory_growth": [median(of_all[-8:]) / median(of_all[4:12])],
        "platform_megabytes": [median(of_all)],
    }


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--submissions", type=int, default=20)
    options.add_argument("--voters", type=int, default=200)
    options.add_argument("--seconds", type=float, default=300)
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = tiny_checkpoints(Path(scratch), args.submissions + 2)
        brief = {"score_samples": 8, "profile_max_concurrency": 2}
        settings = Settings.model_validate({"home": Path(scratch, "home"), "port": 0, **brief})
        with running(settings) as url:
            found = submissions(Client(settings), folders)
            found |= asyncio.run(voters(settings, url, args.voters, args.seconds))
    report(found, args.json)
    faults = ("submissions_unfinished", "foreign_log_lines", "votes_lost")
    sys.exit(any(found[name][0] for name in faults))


if __name__ == "__main__":
    main()
