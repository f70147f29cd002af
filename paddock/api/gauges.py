"""The ledger's state as Prometheus gauges, read at each scrape."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from blocks.ledger.counts import Census
from domain.errors import PaddockError
from domain.lifecycle import Status
from flows.world import World
from paddock.api.health import LedgerCheck


@dataclass(frozen=True, eq=False)
class Gauges(Collector):
    world: World
    ledger_check: LedgerCheck

    def collect(self) -> Iterator[Metric]:
        slots = self.world.slots
        yield _by("gpu_class", "slots", "Slots that are configured.", slots)
        try:
            census = self.world.ledger.counts.census()
        except PaddockError:
            census = None
        yield _gauge("ledger_up", "Whether the ledger answers.", census is not None)
        writable = census is not None and self.ledger_check.problem() is None
        yield _gauge("ledger_writable", "Whether the ledger takes writes.", writable)
        if census:
            yield from _of(census, dict.fromkeys(slots, 0))


def _of(census: Census, no_slots: dict[str, int]) -> Iterator[Metric]:
    statuses = {status.value: census.submissions.get(status, 0) for status in Status}
    yield _by("status", "submissions", "Submissions.", statuses)
    runs = GaugeMetricFamily(
        "paddock_open_runs", "Submissions' runs that are owed.", labels=("flow", "outcome")
    )
    for labels, count in census.open_runs.items():
        runs.add_metric(labels, count)
    yield runs
    oldest = _age(census.oldest_stage) if census.oldest_stage else 0
    yield _gauge("oldest_stage_age_seconds", "Of the stages that run; 0 if none does.", oldest)
    yield _by("gpu_class", "slots_held", "Slots that are held.", no_slots | census.held_slots)
    yield _by(
        "gpu_class", "slots_waiting", "Replicas and jobs that wait.", no_slots | census.waiting
    )
    yield _gauge("votes", "People's votes, imported ones included.", census.votes)
    if census.leaderboard:
        age = _age(census.leaderboard)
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
