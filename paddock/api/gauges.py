"""The ledger's state as Prometheus gauges, read at each scrape."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from blocks.ledger.counts import LedgerCounts
from domain.errors import PaddockError
from domain.submission.lifecycle import Status
from paddock.api.routes.health import LedgerCheck
from services.context import Context


@dataclass(frozen=True, eq=False)
class Gauges(Collector):
    context: Context
    ledger_check: LedgerCheck

    def collect(self) -> Iterator[Metric]:
        slots = self.context.slots
        yield _by("gpu_class", "slots", "Slots that are configured.", slots)
        try:
            snapshot = self.context.ledger.counts.snapshot()
        except PaddockError:
            snapshot = None
        yield _gauge("ledger_up", "Whether the ledger answers.", snapshot is not None)
        writable = snapshot is not None and self.ledger_check.problem() is None
        yield _gauge("ledger_writable", "Whether the ledger takes writes.", writable)
        if snapshot:
            yield from _of(snapshot, dict.fromkeys(slots, 0))


def _of(snapshot: LedgerCounts, no_slots: dict[str, int]) -> Iterator[Metric]:
    statuses = {status.value: snapshot.submissions.get(status, 0) for status in Status}
    yield _by("status", "submissions", "Submissions.", statuses)
    runs = GaugeMetricFamily(
        "paddock_open_runs", "Submissions' runs that are owed.", labels=("flow", "outcome")
    )
    for labels, count in snapshot.open_runs.items():
        runs.add_metric(labels, count)
    yield runs
    oldest = _age(snapshot.oldest_stage) if snapshot.oldest_stage else 0
    yield _gauge("oldest_stage_age_seconds", "Of the stages that run; 0 if none does.", oldest)
    yield _by("gpu_class", "slots_held", "Slots that are held.", no_slots | snapshot.held_slots)
    yield _by(
        "gpu_class", "slots_waiting", "Replicas and jobs that wait.", no_slots | snapshot.waiting
    )
    yield _gauge("votes", "People's votes, imported ones included.", snapshot.votes)
    if snapshot.leaderboard:
        age = _age(snapshot.leaderboard)
        yield _gauge("leaderboard_age_seconds", "Since the ratings were last computed.", age)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"paddock_{name}", meaning, value)


def _by(label: str, name: str, meaning: str, values: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily(f"paddock_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _age(moment: datetime) -> float:
    return max(0, (datetime.now(UTC) - moment).total_seconds())
