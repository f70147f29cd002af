"""Load test: whether one slow component stalls the rest. The baseline is the unloaded platform."""

import json
import random
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from http.client import HTTPConnection
from itertools import count
from pathlib import Path
from statistics import fmean
from threading import Event
from urllib.parse import urlsplit

import psutil
from harness import Samples, interleave, note, ratios
from platforms import HELLO, PARAMS, Platform

from blocks.host.processes import ProcessTable
from domain.submission.lifecycle import Status
from domain.submission.submission import ADMIN

ABANDONED = 270  # requests that clients send to the stopped replica and then drop
BUSY_LOOPS = 4
RUNS = 30  # flow runs started while the CPU is busy
FLOOD = 50  # threads that request battles as one user

_voters = map(str, count())


def latencies(request: Callable[[], object], until: Callable[[int], bool]) -> list[float]:
    """The latencies of one client that sends its requests back to back."""
    found: list[float] = []
    while not until(len(found)):
        began = time.perf_counter()
        request()
        found.append(time.perf_counter() - began)
    return found


def chats(platform: Platform, name: str, until: Callable[[int], bool]) -> list[float]:
    return latencies(lambda: platform.chat(name).raise_for_status(), until)


def battle_seconds(platform: Platform) -> float:
    return fmean(latencies(lambda: platform.battle_and_vote(next(_voters)), lambda n: n == 100))


def during_import(platform: Platform, name: str, votes: int) -> Samples:
    draw = random.Random(0)
    models = [f"outsider {n}" for n in range(200)]
    rows = (
        "{},{},{},{}\n".format(*draw.sample(models, 2), draw.choice(["a", "b", "tie"]), n // 5)
        for n in range(votes)
    )
    content = ("a,b,winner,prompt\n" + "".join(rows)).encode()
    before = chats(platform, name, lambda n: n == 500)
    began = time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(platform.http.post, "/votes/import?cluster=prompt", content=content)
        during = chats(platform, name, lambda _: work.done())
    assert work.result().raise_for_status().json()["added"] == votes
    return {
        "import_chat_slowdown": [fmean(during) / fmean(before)],
        "import_slowest_chat_seconds": [max(during)],
        "import_seconds": [time.monotonic() - began],
    }


def many_deployed(few: Platform, many: Platform, number: int, rounds: int) -> Samples:
    """Copies of the two submissions are inserted as deployed, so they share the two replicas."""
    ledger = many.context.ledger
    originals = ledger.submissions.with_status(Status.DEPLOYED)
    for n in range(number - len(originals)):
        original = originals[n % len(originals)]
        copy = ledger.submissions.create(original.spec, ADMIN)
        ledger.runs.of_submission(copy.id, "deploy").cancel_queued()
        ledger.submissions.update(copy.id, plan=original.plan)
        ledger.claims.claim(copy, original.single.plan.replica.key)
        deployed = ledger.submissions.transition(copy.id, Status.DEPLOYED, "load", "copy")
        for flow in deployed.due_flows:
            ledger.runs.of_submission(copy.id, flow).cancel_queued()
    for platform in (few, many):
        for _ in range(6):  # so that nearly all have a rating
            battle_seconds(platform)
        platform.await_run(platform.create_run("leaderboard"))
    both = {"few": partial(battle_seconds, few), "many": partial(battle_seconds, many)}
    seconds = interleave(rounds, both)
    return {
        "battle_cost_at_many": ratios(seconds["many"], seconds["few"]),
        "battle_and_vote_seconds": seconds["many"],
    }


def during_flood(platform: Platform, rounds: int) -> Samples:
    def flooded() -> float:
        def flood() -> None:
            while not done.is_set():
                platform.http.post("/battles", json=HELLO | {"user_id": "flood"}).raise_for_status()

        done = Event()
        with ThreadPoolExecutor(FLOOD) as pool:
            floods = [pool.submit(flood) for _ in range(FLOOD)]
            seconds = battle_seconds(platform)
            done.set()
        for each in floods:
            each.result()
        return seconds

    seconds = interleave(rounds, {"alone": partial(battle_seconds, platform), "flooded": flooded})
    return {"flood_battle_slowdown": ratios(seconds["flooded"], seconds["alone"])}


def with_stopped_replica(platform: Platform, stopped: str, other: str) -> Samples:
    def abandon() -> None:
        headers = platform.headers | {"Content-Type": "application/json"}
        with ExitStack() as callers:
            for _ in range(ABANDONED):
                caller = callers.enter_context(
                    closing(HTTPConnection(urlsplit(platform.url).netloc))
                )
                caller.request("POST", f"/models/{stopped}/chat", json.dumps(HELLO), headers)
            time.sleep(10)

    def recover() -> float:
        abandon()
        while not platform.chat(stopped).is_success:
            assert time.monotonic() - began < 600, "The replica did not recover."
            time.sleep(1)
        return time.monotonic() - began

    before = chats(platform, other, lambda n: n == 500)
    key = platform.context.ledger.submissions.get(stopped).single.plan.replica.key
    entry = ProcessTable(platform.settings.home / "replicas").running(key)
    assert entry
    for process in platform.processes():
        with suppress(psutil.Error):
            if any(
                each.laddr and each.laddr[1] == entry.port for each in process.net_connections()
            ):
                process.suspend()
    began = time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        recovery = pool.submit(recover)
        during = chats(platform, other, lambda _: recovery.done())
    return {
        "stopped_replica_chat_slowdown": [fmean(during) / fmean(before)],
        "stopped_replica_slowest_chat_seconds": [max(during)],
        "stopped_replica_heal_seconds": [recovery.result()],
    }


def with_busy_cpu(platform: Platform, name: str, model: Path) -> Samples:
    def finished(read: Callable[[], str]) -> tuple[str, float]:
        began = time.monotonic()
        while (state := read()) in ("pending", "queued", "running"):
            time.sleep(1)
        return state, time.monotonic() - began

    baseline = chats(platform, name, lambda n: n == 300)
    client = platform.client
    with ExitStack() as loops:
        for _ in range(BUSY_LOOPS):
            loop = loops.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            loops.callback(loop.kill)
        busy = chats(platform, name, lambda n: n == 300)
        created = [platform.create_run("reconcile") for _ in range(RUNS)]
        states = [platform.await_run(each) for each in created if each.is_success]
        note(f"{len(states)} of {RUNS} runs were accepted")
        new = client.submit({"model_repo": str(model), "generation_params": PARAMS}).submission_id
        status, deploying = finished(lambda: client.info(new).status)
        judging = client.call("POST", "/comparisons", {"submissions": [name, new]})["id"]
        outcome, comparing = finished(lambda: client.call("GET", f"/judgings/{judging}")["outcome"])
    return {
        "busy_runs_accepted": [len(states)],
        "busy_failures": [
            RUNS - states.count("COMPLETED") + (status != "deployed") + (outcome != "completed")
        ],
        "busy_deploy_seconds": [deploying],
        "busy_compare_seconds": [comparing],
        "busy_chat_slowdown": [fmean(busy) / fmean(baseline)],
    }
