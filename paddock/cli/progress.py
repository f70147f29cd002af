"""Shows a submission's stages as they happen."""

import time
from collections.abc import Callable
from datetime import UTC, datetime

from domain.submission.record import Info
from domain.submission.submission import Outcome
from paddock.cli.display import err, log_line, plain
from paddock.client import Client, path_of

POLL_SECONDS = 0.7


def watch(client: Client, submission_id: str, until: Callable[[Info], bool], seen: int = 0) -> Info:
    """Print new log lines above a line for each running stage, until the condition holds."""
    with err.status("") as status:
        while True:
            info = Info(**client.poll(path_of(submission_id)))
            for line in info.logs[seen:]:
                err.print(log_line(line), soft_wrap=True)
            seen = len(info.logs)
            if until(info):
                return info
            status.update(plain(_activity(info)))
            time.sleep(POLL_SECONDS)


def _activity(info: Info) -> str:
    lines = []
    for stage in info.stages:
        if stage.outcome is Outcome.RUNNING:
            seconds = (datetime.now(UTC) - stage.started).total_seconds()
            lines.append(f"{stage.flow}: {stage.name}, {seconds:.0f} s  {stage.detail}")
    waiting = [run.flow for run in info.runs if run.outcome.open]
    return "\n".join(lines) or f"waiting for {' and '.join(waiting) or 'the platform'}"
