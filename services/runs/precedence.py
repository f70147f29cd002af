"""On one machine, `profile` and `score` give way to a judge run, for which someone is waiting."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import wraps
from typing import ParamSpec

from domain.errors import Cancelled
from services.runs.run import ActiveRun, current

P = ParamSpec("P")

_LOCK = "precedence of a judge run"
_POLL_SECONDS = 0.5


class _Preempted(Cancelled): ...


def ahead_of_evaluations(run: ActiveRun) -> AbstractContextManager[None]:
    if run.context.on_cluster:
        return nullcontext()
    return run.lock(_LOCK, "another judge run")


def gives_way(flow: Callable[P, None]) -> Callable[P, None]:
    """Stop the flow's work at its next progress report, and repeat it after the judge run."""

    @wraps(flow)
    def repeated(*args: P.args, **kwargs: P.kwargs) -> None:
        run = current()

        def judge_is_active() -> bool:
            return _LOCK in run.ledger.locks.held()

        def interrupt() -> None:
            if judge_is_active():
                raise _Preempted("A judge run goes first.")

        while True:
            try:
                interrupt()
                with replace(run, interrupt=interrupt).active():
                    return flow(*args, **kwargs)
            except _Preempted:
                run.log(f"{run.flow}: paused for a judge run")
            while judge_is_active():
                run.report("waiting for a judge run")
                time.sleep(_POLL_SECONDS)

    return repeated
