"""Patches Prefect's runner so that polling for work every second costs almost nothing.

Each poll marks the deployments as ready, which uses 3% of a core and writes a gigabyte a day.
The patched runner only polls when a run is due, and often enough to keep the deployments ready.
"""

import math
import sqlite3
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from prefect.client.orchestration import PrefectClient
from prefect.client.schemas import FlowRun
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.sorting import FlowRunSort

from paddock.local.prefect_settings import READY_SECONDS

MAX_RETRYING_PER_DEPLOYMENT = 2
_SCHEDULED = FlowRunFilter.model_validate({"state": {"type": {"any_": ["SCHEDULED"]}}})


class _NextRun:
    """Caches when the next run is due, until something is committed to Prefect's database."""

    def __init__(self, database: Path) -> None:
        self._database = sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)
        self._version: int | None = None
        self._due: datetime | None = None

    async def due(self, client: PrefectClient) -> datetime | None:
        version = None
        with suppress(sqlite3.OperationalError):  # e.g. while the server restarts
            [version] = self._database.execute("PRAGMA data_version").fetchone()
        if version is None or version != self._version:
            runs = await client.read_flow_runs(
                flow_run_filter=_SCHEDULED, sort=FlowRunSort.NEXT_SCHEDULED_START_TIME_ASC, limit=1
            )
            self._version = version
            self._due = None
            if runs:
                self._due = runs[0].next_scheduled_start_time or datetime.now(UTC)
        return self._due


def _limit_retries(runs: Sequence[FlowRun]) -> list[FlowRun]:
    """Of the runs that wait on a concurrency limit, retry only each deployment's oldest few.

    Each retry costs several writes, so retrying a long queue would overload the server.
    """
    waiting = Counter[object]()
    kept = []
    for run in sorted(runs, key=lambda run: run.created or datetime.now(UTC)):
        if run.state_name == "AwaitingConcurrencySlot":
            waiting[run.deployment_id] += 1
            if waiting[run.deployment_id] > MAX_RETRYING_PER_DEPLOYMENT:
                continue
        kept.append(run)
    return kept


def poll_only_when_due(home: Path) -> None:
    poll = PrefectClient.get_scheduled_flow_runs_for_deployments
    last_poll = -math.inf
    next_run = _NextRun(home / "prefect" / "prefect.db")

    async def poll_if_due(client: PrefectClient, **options: Any) -> Any:
        nonlocal last_poll
        due = await next_run.due(client)
        has_work = due and due <= options["scheduled_before"]
        if not has_work and time.monotonic() - last_poll < READY_SECONDS / 2:
            return []
        last_poll = time.monotonic()
        return _limit_retries(await poll(client, **options))

    PrefectClient.get_scheduled_flow_runs_for_deployments = poll_if_due  # type: ignore[assignment,method-assign]
