"""Load test: many submissions at once, then many voters while the API is killed."""

import asyncio
import re
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from statistics import fmean, median

import httpx
import psutil
from harness import Samples, note
from platforms import Platform, submit_and_wait

from domain.submission.lifecycle import Status
from domain.submission.submission import Outcome
from paddock.client import Client

_KEY = re.compile(r"(?:artifact|replica|profile)-[0-9a-f]{24}")


def submissions(client: Client, folders: list[Path]) -> Samples:
    """The baseline is a single submission on the same platform, after one for warm-up."""
    submit_and_wait(client, folders[:1])
    _, alone = submit_and_wait(client, folders[1:2])
    infos, together = submit_and_wait(client, folders[2:])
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
    """Record each acknowledged vote in `votes`. Return the number of retries."""
    retries = 0

    async def post(path: str, body: object) -> httpx.Response | None:
        nonlocal retries
        while time.monotonic() < end:
            with suppress(httpx.TransportError):
                answer = await http.post(path, json=body)
                if answer.status_code not in (429, 503):
                    return answer.raise_for_status()
            retries += 1
            await asyncio.sleep(2)
        return None

    for turn in count():
        history = [{"sender": "user", "message": f"Hello from voter {voter}, for time {turn}."}]
        opened = await post("/battles", {"chat_history": history, "user_id": str(voter)})
        if not opened:
            break
        battle = opened.json()["battle_id"]
        label = "ab"[turn % 2]
        if await post(f"/battles/{battle}/vote", {"vote": label}):
            votes[battle] = label
    return retries


async def voters(platform: Platform, number: int, seconds: float) -> Samples:
    api = platform.api
    votes: dict[str, str] = {}
    memory: list[tuple[float, float]] = []

    def megabytes(processes: list[psutil.Process]) -> float:
        total = 0
        for process in processes:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss  # Forks share most of their pages.
        return total / 1e6

    async def watch() -> None:
        for tick in range(1, 41):
            await asyncio.sleep(began + tick * seconds / 40 - time.monotonic())
            processes = platform.processes()
            memory.append((megabytes(api()), await asyncio.to_thread(megabytes, processes)))
            if tick == 20:
                note(f"Killing the API, after {len(votes):,} votes")
                api()[0].kill()

    url, headers = platform.url, platform.headers
    limits = httpx.Limits(max_connections=None)
    began = time.monotonic()
    async with httpx.AsyncClient(base_url=url, headers=headers, limits=limits, timeout=120) as http:
        watcher = asyncio.create_task(watch())
        retries = await asyncio.gather(
            *(vote(http, n, began + seconds, votes) for n in range(number))
        )
        await watcher

    arena = platform.context.ledger.arena
    lost = sum(arena.battle(name, "admin").label != label for name, label in votes.items())
    of_api, of_all = zip(*memory, strict=True)
    return {
        "votes_acknowledged": [len(votes)],
        "votes_lost": [lost],
        "requests_repeated": [sum(retries)],
        # Before and after the kill: the API process's final memory over its memory halfway.
        "api_memory_growth": [
            fmean(of_api[n + 17 : n + 20]) / fmean(of_api[n + 8 : n + 11]) for n in (0, 20)
        ],
        "platform_memory_growth": [median(of_all[-8:]) / median(of_all[4:12])],
        "platform_megabytes": [median(of_all)],
    }
