"""The load test's cost of a platform that nobody uses."""

import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from typing import NamedTuple

import psutil
from harness import Samples, note
from platforms import Platform

from services.runs.deployments import deployments

DAY = 86_400


class Cost(NamedTuple):
    seconds: float
    cpu: float
    written: float  # bytes sent to the disk
    grown: float  # bytes that the databases and logs gained


def idle(platform: Platform, seconds: float) -> Samples:
    """A quiet stretch, plus one run of each scheduled flow as often as its schedule says."""
    note("Waiting for the last runs, and then measuring the idle platform")
    time.sleep(1.5 * platform.settings.leaderboard_interval)
    runs = platform.prefect.post("/flow_runs/count").json()
    quiet = _cost(platform, lambda: time.sleep(seconds))
    runs = platform.prefect.post("/flow_runs/count").json() - runs
    a_day = [figure * DAY / quiet.seconds for figure in quiet[1:]]

    for deployment in deployments(platform.settings):
        for scheduled in deployment.schedules or ():

            def run(flow: str = str(deployment.flow_name)) -> None:
                platform.await_run(platform.create_run(flow))
                time.sleep(10)  # Prefect writes events and task runs in batches.

            cost = _cost(platform, run)
            times = DAY / scheduled.schedule.interval.total_seconds()  # type: ignore[union-attr]
            for n, (figure, base) in enumerate(zip(cost[1:], quiet[1:], strict=True)):
                a_day[n] += times * max(0, figure - base * cost.seconds / quiet.seconds)
    cpu, written, grown = a_day
    return {
        "idle_core_percent": [100 * cpu / DAY],
        "idle_megabytes_written_a_day": [written / 1e6],
        "idle_megabytes_grown_a_day": [grown / 1e6],
        "idle_unscheduled_runs": [runs],
    }


def _cost(platform: Platform, action: Callable[[], object]) -> Cost:
    """Each process is sampled ten times a second, so that short-lived ones count too."""
    latest: dict[psutil.Process, tuple[float, float]] = {}

    def totals() -> tuple[float, float]:
        for process in platform.processes():
            with suppress(psutil.Error):
                times = process.cpu_times()
                latest[process] = times.user + times.system, process.io_counters().write_bytes
        return sum(cpu for cpu, _ in latest.values()), sum(size for _, size in latest.values())

    began, (cpu, written), size = time.monotonic(), totals(), _size(platform)
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(action)
        while wait([work], timeout=0.1).not_done:
            totals()
        work.result()
    seconds, (cpu_after, written_after) = time.monotonic() - began, totals()
    return Cost(seconds, cpu_after - cpu, written_after - written, _size(platform) - size)


def _size(platform: Platform) -> int:
    """A database counts by its pages: its file grows only at a checkpoint."""
    home = platform.settings.home
    total = sum(file.stat().st_size for file in home.rglob("*.log"))
    for file in home.rglob("*.db"):
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as db:
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            total += db.execute(query).fetchone()[0]
    return total
