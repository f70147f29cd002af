"""Load test: the CPU and disk cost of an idle platform."""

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
    written: float  # bytes written to disk
    grown: float  # growth of the databases and logs, in bytes


def idle(platform: Platform, seconds: float) -> Samples:
    """Daily cost: an idle period, plus each scheduled flow's cost times its runs per day."""
    note("Waiting for runs to finish, then measuring the idle platform")
    time.sleep(1.5 * platform.settings.leaderboard_interval)
    runs = platform.prefect.post("/flow_runs/count").json()
    quiet = _cost(platform, lambda: time.sleep(seconds))
    runs = platform.prefect.post("/flow_runs/count").json() - runs
    per_day = [figure * DAY / quiet.seconds for figure in quiet[1:]]

    for deployment in deployments(platform.settings):
        for scheduled in deployment.schedules or ():

            def run(flow: str = str(deployment.flow_name)) -> None:
                platform.await_run(platform.create_run(flow))
                time.sleep(10)  # Prefect writes events and task runs in batches.

            cost = _cost(platform, run)
            times = DAY / scheduled.schedule.interval.total_seconds()  # type: ignore[union-attr]
            for n, (figure, base) in enumerate(zip(cost[1:], quiet[1:], strict=True)):
                per_day[n] += times * max(0, figure - base * cost.seconds / quiet.seconds)
    cpu, written, grown = per_day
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

    began = time.monotonic()
    cpu, written = totals()
    size = _size(platform)
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(action)
        while wait([work], timeout=0.1).not_done:
            totals()
        work.result()
    seconds = time.monotonic() - began
    cpu_after, written_after = totals()
    return Cost(seconds, cpu_after - cpu, written_after - written, _size(platform) - size)


def _size(platform: Platform) -> int:
    """Size a database by its page count, because its file grows only at a WAL checkpoint."""
    home = platform.settings.home
    total = sum(file.stat().st_size for file in home.rglob("*.log"))
    for file in home.rglob("*.db"):
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as db:
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            total += db.execute(query).fetchone()[0]
    return total
