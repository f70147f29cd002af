"""Starts `reconcile` and `leaderboard` between their scheduled runs, when they have work.

A run costs a process or a pod. A check is a few reads, in a process that is there anyway.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from uuid import UUID

from domain.errors import NotFound, explain
from flows.leaderboard import below_floor, past_grace
from flows.support import orphans, stalled
from services.context import Context
from services.runs import dispatch
from services.serving import health

log = logging.getLogger(__name__)


class Watcher:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._rated: object = None  # the inputs of the last `leaderboard` run that completed
        self._rating: tuple[UUID, object] | None = None  # the last that was started, with its own

    def start(self) -> None:
        settings = self._context.settings
        for check, interval in (
            (self.check_reconcile, settings.reconcile_interval),
            (self.check_leaderboard, settings.leaderboard_interval),
        ):
            threading.Thread(target=_repeat, args=(check, interval), daemon=True).start()

    def check_reconcile(self) -> None:
        context = self._context
        finders: tuple[Callable[[Context], object], ...] = (
            stalled.find_zombies,
            stalled.find_stalled,
            health.examine,
            orphans.find_orphans,
            lambda world: context.ledger.imports.abandoned(),
        )
        # A store that is down keeps no replica from restarting.
        if any(_attempt(partial(find, context)) for find in finders) and self._is_idle("reconcile"):
            dispatch.start_scheduled("reconcile", "with repairs due")

    def check_leaderboard(self) -> None:
        context, ledger = self._context, self._context.ledger
        if self._rating and _has_completed(self._rating[0]):
            self._rated, self._rating = self._rating[1], None
        submissions = ledger.submissions
        inputs = ledger.arena.vote_count(), submissions.last_transition(), submissions.pinned()
        due = inputs != self._rated or any(below_floor(context)) or any(past_grace(context))
        if due and self._is_idle("leaderboard"):
            self._rating = dispatch.start_scheduled("leaderboard", "after a change"), inputs

    def _is_idle(self, flow: str) -> bool:
        """No run of it is due or under way, but for those that have died."""
        now = datetime.now(UTC)
        runs = stalled.active_runs(self._context).get(flow, ())
        due = {str(run.id) for run in runs if (run.expected_start_time or now) <= now}
        return not due or due <= set(stalled.find_zombies(self._context))


def _has_completed(run_id: UUID) -> bool:
    with suppress(NotFound):
        return bool((state := dispatch.read(run_id).state) and state.is_completed())
    return False


def _repeat(check: Callable[[], None], interval: float) -> None:
    while True:
        time.sleep(interval)
        _attempt(check)


def _attempt(check: Callable[[], object]) -> object:
    try:
        return check()
    except Exception as error:
        log.warning("A check for work failed: %s", explain(error))
        return None
