from datetime import UTC, datetime

import pytest

from domain.arena.standing import Retirement
from domain.chat.params import GenerationParams
from domain.deployment.latency import Level, Profile
from domain.submission.friendliness import Sample, Score
from domain.submission.lifecycle import Failure, Status
from domain.submission.record import Thresholds
from domain.submission.record_rules import ineligible_reason, make_record, model_size, pacific_date
from domain.submission.spec import Spec
from domain.submission.submission import ADMIN, Run, Submission

PENDING = Submission(
    id="owner-model_v1",
    developer=ADMIN,
    timestamp=datetime(2025, 1, 2, 3, 4, 5, 678, UTC),
    spec=Spec(model_repo="owner/model", hf_auth_token="hf_verysecret"),
    status=Status.PENDING,
    attempt=1,
)


def record(runs=(), latency_target=3.7, **findings):
    thresholds = Thresholds(latency_target=latency_target)
    return make_record(PENDING.model_copy(update=findings), thresholds, runs=runs)


@pytest.mark.parametrize(
    ("parameters", "size"),
    [(134_515_008, "135M"), (999_600_000, "1B"), (7_600_000_000, "8B"), (50_000, "<1M")],
)
def test_a_size_is_in_billions_or_else_millions(parameters, size):
    assert model_size(parameters) == size


@pytest.mark.parametrize(("month", "day"), [(1, 1), (7, 2)])
def test_the_pacific_date_follows_daylight_saving(month, day):
    assert pacific_date(datetime(2025, month, 2, 7, 30, tzinfo=UTC)).day == day


@pytest.mark.parametrize(
    ("status", "tokens", "battles", "reason"),
    [
        (Status.FAILED, 64, 0, "failed"),
        (Status.INACTIVE, 64, 0, "max_output_tokens!=32"),
        (Status.INACTIVE, 32, 99, "num_battles<100"),
        (Status.INACTIVE, 32, 100, None),
        (Status.DEPLOYED, 32, 0, None),
    ],
)
def test_the_first_reason_for_ineligibility_is_given(status, tokens, battles, reason):
    thresholds = Thresholds(eligible_output_tokens=32, eligible_battles=100)
    spec = Spec(model_repo="o/m", generation_params=GenerationParams(max_output_tokens=tokens))
    submission = PENDING.model_copy(update={"spec": spec, "status": status})
    assert ineligible_reason(submission, battles, thresholds) == reason


@pytest.mark.parametrize(("attempt", "reason"), [(1, None), (2, "num_battles<5000")])
def test_early_retirement_waives_the_battle_minimum_until_a_redeploy(attempt, reason):
    verdict = Retirement(reason="far behind", early=True, battles=120, attempt=1)
    found = record(status=Status.INACTIVE, retirement=verdict, attempt=attempt)
    assert (found.ineligible_reason, bool(found.retirement)) == (reason, attempt == 1)


@pytest.mark.parametrize(
    "figure", ["family_friendly_score", "throughput_3p7s", "win_ratio", "celo_rating", "defects"]
)
def test_an_unmeasured_figure_is_null_with_a_reason(figure):
    assert getattr(record(), figure) is None
    assert record().missing[figure]


def test_a_failed_flow_explains_its_missing_figures():
    failure = Failure(stage="sweep", cause="It died.", remedy="")
    found = record(runs=[Run(flow="profile", outcome="failed", failure=failure)])
    assert found.missing["latencies"] == "sweep failed: It died."


def test_a_model_that_never_replied_has_no_score_rather_than_zero():
    sample = Sample(number=0, probe_id="p", provoking=False, outcome="empty", text="")
    found = record(score=Score.of([sample], "probes", "classifier"))
    assert found.family_friendly_score is None
    assert "1 got empty replies" in found.missing["family_friendly_score"]


def test_a_slow_cpu_has_a_peak_and_a_rate_at_its_own_target():
    levels = [Level.of(1, [8], 8), Level.of(3, [12] * 3, 12)]
    profile = Profile(key="k", hardware="CPU", levels=levels, disturbed=False)
    found = record(profile=profile, latency_target=10)
    assert (found.throughput_3p7s, found.throughput_at_target) == (None, 0.2)
    assert (found.peak_throughput, found.gpu_counts) == (0.25, {"CPU": 1})
    assert found.missing["throughput_3p7s"] == "3.7 s is outside the measured 8.00 to 12.00 s"
    assert "peak_throughput" not in found.missing


def test_the_json_has_a_timestamp_that_old_clients_read_and_no_token():
    text = record().model_dump_json()
    assert '"timestamp":"2025-01-02T03:04:05+00:00"' in text
    assert "hf_verysecret" not in text
