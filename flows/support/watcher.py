"""Starts `reconcile` and `leaderboard` between their scheduled runs, when they have work.

A flow run needs a new process or pod. A check needs only a few reads, in an existing process.
"""

import logging
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from uuid import UUID

from domain.errors import explain
from flows.support import lost_runs, orphans
from services.arena.retirement import below_floor, past_grace
from services.context import Context
from services.runs import dispatch
from services.serving import health
from services.submissions import source_cache

log = logging.getLogger(__name__)


class Watcher:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._rated: object = None  # the inputs of the last `leaderboard` run that completed
        self._rating: tuple[UUID, object] | None = None  # the last run started, and its inputs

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
            lost_runs.find_dead,
            lost_runs.find_stalled,
            health.find_unhealthy,
            orphans.find_orphans,
            source_cache.needs_trim,
            lambda _: context.ledger.imports.abandoned(),
        )
        # Each is tried on its own, so that a store outage does not block a replica's restart.
        if any(_attempt(partial(find, context)) for find in finders) and self._is_idle("reconcile"):
            dispatch.start_scheduled("reconcile", "with repairs due")

    def check_leaderboard(self) -> None:
        context = self._context
        ledger = context.ledger
        if self._rating and _has_completed(self._rating[0]):
            self._rated = self._rating[1]
            self._rating = None
        submissions = ledger.submissions
        protected = submissions.pinned(), ledger.aliases.protected()
        votes = ledger.arena.revision(), ledger.keeps.last_decision()
        inputs = votes, submissions.last_transition(), protected
        due = inputs != self._rated or below_floor(context) or past_grace(context)
        if due and self._is_idle("leaderboard"):
            self._rating = dispatch.start_scheduled("leaderboard", "after a change"), inputs

    def _is_idle(self, flow: str) -> bool:
        """Whether no run of the flow is due or in progress. Dead runs do not count."""
        now = datetime.now(UTC)
        runs = lost_runs.active_runs(self._context).get(flow, ())
        due = {str(run.id) for run in runs if (run.expected_start_time or now) <= now}
        return not due or due <= set(lost_runs.find_dead(self._context))


def _has_completed(run_id: UUID) -> bool:
    state = dispatch.state_of(run_id)
    return state is not None and state.is_completed()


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
