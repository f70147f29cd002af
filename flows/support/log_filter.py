"""Keeps the tracebacks of Paddock's own errors out of Prefect's logs: the message is enough."""

import logging

from prefect.exceptions import CancelledRun, FailedRun

from domain.errors import PaddockError


def drop_expected_tracebacks() -> None:
    for name in ("prefect.engine", "prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_keep)


def _keep(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, PaddockError):
        record.exc_info = None
    # Prefect logs a flow that returned a failed or cancelled state as an unexpected exception.
    return not isinstance(error, (FailedRun, CancelledRun))
