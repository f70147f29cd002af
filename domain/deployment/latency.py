"""Latency statistics, and the choice of concurrency levels in a profile."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from domain.values import Value

REFERENCE_LATENCY = 3.7  # seconds; the latency at which Chaiverse states throughput
PERCENTILES = (5, *range(10, 100, 10), 95, 99)
SATURATION_GAIN = 1.2  # a doubling that raises throughput by less than this has saturated


def percentile(values: Sequence[float], rank: float) -> float:
    """Linear interpolation between the two nearest values."""
    ordered = sorted(values)
    position = (len(ordered) - 1) * rank / 100
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)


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
    """What `batch_size` clients saw, each sending its next request as soon as it could."""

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
    disturbed: bool  # live replicas worked on the same machine meanwhile

    @property
    def peak_throughput(self) -> float:
        return max(level.throughput for level in self.levels)


def throughput_at(levels: Sequence[Level], latency: float) -> float | None:
    """Requests a second when the mean latency is `latency`; None outside the measured range."""
    if (pair := _bracket(levels, latency)) is None:
        return None
    low, high = pair
    span = high.latency_mean - low.latency_mean
    share = (latency - low.latency_mean) / span if span else 0.0
    return round((low.batch_size + share * (high.batch_size - low.batch_size)) / latency, 2)


def next_level(levels: Sequence[Level], target: float, most: int) -> int | None:
    """The concurrency to measure next: double up to saturation, and bracket the target closely."""
    if not levels:
        return 1
    ordered = sorted(levels, key=lambda level: level.batch_size)
    top = ordered[-1]
    if top.batch_size < most:
        best_below = max((level.throughput for level in ordered[:-1]), default=0.0)
        if top.throughput >= SATURATION_GAIN * best_below:
            return min(2 * top.batch_size, most)
        if top.latency_mean < target:
            # Past saturation latency grows with concurrency (Little's law): jump over the target.
            return min(math.ceil(1.2 * top.batch_size * target / top.latency_mean), most)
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
