from types import SimpleNamespace

import pytest

from domain.deployment.latency import Level
from domain.evaluation.exchange import StoredReply, Timing
from domain.evaluation.speed import Cost, MeasuredSpeed

LEVELS = (Level.of(1, [2.0], seconds=2), Level.of(4, [4.0] * 4, seconds=2))
TIMED = StoredReply(
    input_tokens=400, output_tokens=30, timing=Timing(seconds=3, concurrency=6, shared=True)
)


def speed(**changes):
    fields = {
        "submission_type": "basic",
        "latencies": LEVELS,
        "gpu_counts": {"NVIDIA L40S": 1},
        "max_input_tokens": 1024,
        "max_output_tokens": 64,
        "profile_disturbed": False,
    }
    return MeasuredSpeed.of(SimpleNamespace(**fields | changes), [TIMED])


def test_speed_comes_from_the_profile_and_else_from_the_comparison():
    assert str(speed()) == "32.0 tokens/s, 2.00 s a reply, up to 2.00 replies/s"
    assert str(speed(latencies=None)) == "10.0 tokens/s, 3.00 s a reply, up to 2.00 replies/s"


@pytest.mark.parametrize(
    "change",
    [
        {"gpu_counts": {"NVIDIA RTX A6000": 1}},
        {"max_input_tokens": 256},
        {"max_output_tokens": 128},
        {"profile_disturbed": True},
        {"latencies": None},
        {"submission_type": "endpoint"},
    ],
)
def test_speeds_under_different_load_are_not_comparable(change):
    assert speed().comparable_with(speed())
    assert not speed().comparable_with(speed(**change))


def test_two_disturbed_profiles_are_not_comparable_either():
    assert not speed(profile_disturbed=True).comparable_with(speed(profile_disturbed=True))


def test_a_thousand_replies_cost_their_gpu_time_or_their_tokens():
    assert Cost.of_gpus(3.6, speed()).dollars == pytest.approx(0.5)  # 500 s
    assert Cost.of_tokens(1, 10, [TIMED]).dollars == pytest.approx(0.7)
    assert (
        str(Cost.of_tokens(1, 10, [StoredReply()])) == "none (the endpoint does not count tokens)"
    )
