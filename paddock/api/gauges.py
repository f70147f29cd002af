"""The ledger's state as Prometheus gauges, read at each scrape."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from blocks.ledger.counts import LedgerCounts
from domain.errors import PaddockError
from domain.submission.lifecycle import Status
from paddock.api.ledger_check import LedgerCheck
from services.context import Context


@dataclass(frozen=True, eq=False)
class Gauges(Collector):
    context: Context
    ledger_check: LedgerCheck

    def collect(self) -> Iterator[Metric]:
        slots = self.context.slots
        yield _labelled_gauge("slots", "Configured slots.", "gpu_class", slots)
        try:
            counts = self.context.ledger.counts.snapshot()
        except PaddockError:
            counts = None
        yield _gauge("ledger_up", "Whether the ledger is reachable.", counts is not None)
        writable = counts is not None and self.ledger_check.error() is None
        yield _gauge("ledger_writable", "Whether the ledger accepts writes.", writable)
        if counts:
            yield from _ledger_gauges(counts, gpu_classes=slots)


def _ledger_gauges(counts: LedgerCounts, gpu_classes: Iterable[str]) -> Iterator[Metric]:
    statuses = {status.value: counts.submissions.get(status, 0) for status in Status}
    yield _labelled_gauge("submissions", "Submissions by status.", "status", statuses)

    runs = GaugeMetricFamily(
        "paddock_open_runs", "Submission runs, queued or running.", labels=("flow", "outcome")
    )
    for labels, count in counts.open_runs.items():
        runs.add_metric(labels, count)
    yield runs

    oldest = _age(counts.oldest_stage) if counts.oldest_stage else 0
    yield _gauge("oldest_stage_age_seconds", "Age of the oldest running stage, or 0.", oldest)

    zeros = dict.fromkeys(gpu_classes, 0)
    yield _labelled_gauge("slots_held", "Slots in use.", "gpu_class", zeros | counts.held_slots)
    yield _labelled_gauge(
        "slots_waiting",
        "Replicas and jobs waiting for a slot.",
        "gpu_class",
        zeros | counts.waiting,
    )

    yield _gauge("votes", "Human votes, including imported ones.", counts.votes)
    if counts.leaderboard:
        age = _age(counts.leaderboard)
        yield _gauge("leaderboard_age_seconds", "Time since the ratings were last computed.", age)


def _gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"paddock_{name}", description, value)


def _labelled_gauge(name: str, description: str, label: str, values: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily(f"paddock_{name}", description, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _age(moment: datetime) -> float:
    return max(0, (datetime.now(UTC) - moment).total_seconds())
