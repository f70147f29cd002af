"""The routes that say whether the platform works. They need no key."""

import threading
import time

from fastapi import APIRouter, Request

from blocks.ledger import Ledger
from domain.errors import Outage, PaddockError
from domain.values import Value

router = APIRouter(tags=["platform"])

CACHE_SECONDS = 2


class Health(Value):
    status: str
    version: str


class LedgerCheck:
    """Anyone may ask, and each check is a write, so one runs at a time and is cached."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._checking = ledger, threading.Lock()
        self._problem: PaddockError | None = None
        self._expires = 0.0

    def problem(self) -> PaddockError | None:
        if time.monotonic() >= self._expires and self._checking.acquire(blocking=False):
            try:
                self._ledger.check_writable()
                self._problem = None
            except PaddockError as error:
                self._problem = error
            finally:
                self._expires = time.monotonic() + CACHE_SECONDS
                self._checking.release()
        return self._problem


@router.get("/health")
def health(request: Request) -> Health:
    """503 while the ledger cannot be written."""
    if problem := request.app.state.ledger_check.problem():
        raise Outage(problem.cause, problem.remedy)
    return alive(request)


@router.get("/health/live")
def alive(request: Request) -> Health:
    """For probes that restart the process: it needs a free thread, and no ledger."""
    return Health(status="ok", version=request.app.version)
