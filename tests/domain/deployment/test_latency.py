import random

import pytest

from domain.deployment.latency import Level, next_level, percentile, throughput_at


def level(clients, latency):
    return Level.of(clients, [latency] * clients, seconds=latency)


def sweep(device, target=3.7, max_concurrency=64, timeout=600):
    """Run a profile's sweep. `device(clients)` returns the latency at that concurrency."""
    levels = []
    while clients := next_level(levels, target, max_concurrency, timeout):
        assert 1 <= clients <= max_concurrency
        assert clients not in [done.batch_size for done in levels]
        levels.append(level(clients, device(clients)))
    return levels


@pytest.mark.parametrize(("rank", "expected"), [(0, 10), (25, 15), (50, 20), (90, 36), (100, 40)])
def test_percentiles_interpolate_linearly(rank, expected):
    assert percentile([40, 10, 20], rank) == pytest.approx(expected)


def test_a_level_summarizes_its_requests():
    found = Level.of(2, [1, 1, 4], seconds=6)
    assert (found.throughput, found.latency_mean, found.latency_p50) == (0.5, 2, 1)
    assert found.latency_p90 == pytest.approx(3.4)


@pytest.mark.parametrize(
    ("latency", "expected"), [(1.9, None), (2, 0.5), (3, 1.0), (4, 1.25), (4.1, None)]
)
def test_throughput_is_interpolated_but_never_extrapolated(latency, expected):
    assert throughput_at([level(5, 4), level(1, 2)], latency) == expected


DEVICES = {
    "a 24B model on an L40S": lambda clients: 1.45 + 0.71 * clients,
    "a 13B model on an L40S": lambda clients: 0.95 + 0.39 * clients,
    "one request at a time": lambda clients: 0.2 * clients,
    "free batching up to 16": lambda clients: max(1, clients / 16) * 1.5,
    "a cliff past 8": lambda clients: 1 if clients <= 8 else 5 * clients,
}


@pytest.mark.parametrize("name", DEVICES)
def test_a_sweep_brackets_the_target_closely_in_few_levels(name):
    levels = sweep(DEVICES[name])
    below = max(found.batch_size for found in levels if found.latency_mean <= 3.7)
    above = min(found.batch_size for found in levels if found.latency_mean > 3.7)
    assert above <= max(below + 1, 1.5 * below)
    assert len(levels) <= 10


@pytest.mark.parametrize(
    ("device", "expected"),
    [(lambda clients: 10 * clients, [1, 2]), (lambda _: 0.1, [1, 2, 4, 8, 12])],
    ids=["saturation", "limit"],
)
def test_a_sweep_stops_when_it_cannot_meet_the_target(device, expected):
    assert [found.batch_size for found in sweep(device, max_concurrency=12)] == expected


@pytest.mark.parametrize(
    ("device", "expected"),
    [(lambda clients: 400 * clients, [1]), (lambda clients: 100 + 25 * clients, [1, 2, 4, 8, 12])],
)
def test_a_sweep_of_long_requests_stops_before_they_time_out(device, expected):
    assert [found.batch_size for found in sweep(device, timeout=600)] == expected


def test_a_sweep_ends_however_noisy_the_device_is():
    noise = random.Random(0)
    assert max(len(sweep(lambda _: noise.uniform(0.1, 8))) for _ in range(300)) <= 20
