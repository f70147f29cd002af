"""Latency statistics, and the concurrency levels that a latency profile measures."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from domain.values import Value

REFERENCE_LATENCY = 3.7  # seconds; the latency at which Chaiverse reports throughput
PERCENTILES = (5, *range(10, 100, 10), 95, 99)
SATURATION_GAIN = 1.2  # saturated once doubling the concurrency gains less than this factor
TIMEOUT_SHARE = 0.75  # of the request timeout, that a profile's requests are expected to take


def percentile(values: Sequence[float], rank: float) -> float:
    """Return the linearly interpolated percentile."""
    import numpy as np  # Imported here to keep the CLI's startup fast.

    return float(np.percentile(values, rank))


class StressCheck(Value):
    latencies: tuple[float, ...]
    percentiles: dict[int, float]
    mean: float

    @classmethod
    def of(cls, latencies: Sequence[float]) -> "StressCheck":
        percentiles = {rank: percentile(latencies, rank) for rank in PERCENTILES}
        return cls(latencies=tuple(latencies), percentiles=percentiles, mean=fmean(latencies))

    def __str__(self) -> str:
        ranks = ", ".join(f"p{rank} {seconds:.3f}" for rank, seconds in self.percentiles.items())
        return f"{ranks}; mean {self.mean:.3f} s"


class Level(Value):
    """Measurements with `batch_size` concurrent clients, each sending requests back to back."""

    batch_size: int
    throughput: float
    latency_mean: float
    latency_p50: float
    latency_p90: float
    samples: int | None = None

    @classmethod
    def of(cls, batch_size: int, latencies: Sequence[float], seconds: float) -> "Level":
        return cls(
            batch_size=batch_size,
            throughput=len(latencies) / seconds,
            latency_mean=fmean(latencies),
            latency_p50=percentile(latencies, 50),
            latency_p90=percentile(latencies, 90),
            samples=len(latencies),
        )


class Profile(Value):
    key: str
    hardware: str
    levels: tuple[Level, ...]
    disturbed: bool  # live replicas served traffic on the same machine during the measurement

    @property
    def peak_throughput(self) -> float:
        return max(level.throughput for level in self.levels)


def throughput_at(levels: Sequence[Level], latency: float) -> float | None:
    """Interpolate requests/s at this mean latency. Returns None outside the measured range."""
    if (pair := _bracket(levels, latency)) is None:
        return None
    low, high = pair
    span = high.latency_mean - low.latency_mean
    fraction = (latency - low.latency_mean) / span if span else 0.0
    concurrency = low.batch_size + fraction * (high.batch_size - low.batch_size)
    return round(concurrency / latency, 2)


def next_level(
    levels: Sequence[Level], target: float, max_concurrency: int, timeout: float = math.inf
) -> int | None:
    """Choose the next concurrency: double until saturation, then bisect around the target."""
    if not levels:
        return 1
    ordered = sorted(levels, key=lambda level: level.batch_size)
    top = ordered[-1]
    # At worst, latency grows in proportion to the concurrency.
    within_timeout = top.batch_size * TIMEOUT_SHARE * timeout / top.latency_p90
    max_concurrency = int(min(max_concurrency, within_timeout))
    if top.batch_size < max_concurrency:
        best_below = max((level.throughput for level in ordered[:-1]), default=0.0)
        if top.throughput >= SATURATION_GAIN * best_below:
            return min(2 * top.batch_size, max_concurrency)
        if top.latency_mean < target:
            # Past saturation latency grows with concurrency (Little's law): jump over the target.
            return min(math.ceil(1.2 * top.batch_size * target / top.latency_mean), max_concurrency)
    if pair := _bracket(levels, target):
        low, high = (level.batch_size for level in pair)
        if high - low > max(1, low // 2):
            return (low + high) // 2
    return None


def _bracket(levels: Sequence[Level], latency: float) -> tuple[Level, Level] | None:
    for low, high in pairwise(sorted(levels, key=lambda level: level.batch_size)):
        if low.latency_mean <= latency <= high.latency_mean:
            return low, high
    return None
