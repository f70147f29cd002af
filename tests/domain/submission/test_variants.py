from datetime import UTC, datetime

import pytest

from domain.submission.endpoint import EndpointSpec
from domain.submission.grid import expand
from domain.submission.record import Thresholds
from domain.submission.record_rules import make_record
from domain.submission.spec import Spec
from domain.submission.submission import ADMIN, Submission
from domain.submission.variants import differences, distinct_names


def record(number, fields):
    if "url" in fields:
        spec = EndpointSpec.parse({"model": "m"} | fields)
    else:
        spec = Spec.parse({"model_repo": "o/m"} | fields)
    submission = Submission(
        id=f"m_v{number}",
        developer=ADMIN,
        timestamp=datetime.now(UTC),
        spec=spec,
        status="pending",
        attempt=1,
    )
    return make_record(submission, Thresholds())


@pytest.mark.parametrize(
    ("specs", "expected"),
    [
        ([{}, {}], ["", ""]),
        ([{}, {"model_repo": "o/other", "formatter": "chatml"}], ["", ""]),
        ([{}, {"formatter": "chatml"}], ["formatter default", "formatter chatml"]),
        (
            [{}, {"generation_params": {"dry_multiplier": 0.8}}],
            ["dry_multiplier 0.0", "dry_multiplier 0.8"],
        ),
        (expand({"model_name": "A", "generation_params": {"top_k": [4, 40]}}), ["", ""]),
        (
            expand({"generation_params": {"stopping_words": [["\n"], []]}}),
            ['stopping_words ["\\n"]', "stopping_words []"],
        ),
        (
            expand({"formatter": [{"response_template": "A:"}, {"response_template": "B:"}]}),
            ['response_template "A:"', 'response_template "B:"'],
        ),
        (
            [{"model_name": "top_k 40", "generation_params": {"top_k": k}} for k in (4, 40)],
            ["top_k 4", ""],
        ),
        ([{}, {"evaluations": []}], ["evaluations profile + score", "evaluations none"]),
        (
            [{"formatter": {"response_template": f"{'x' * 50} and then {end}"}} for end in "AB"],
            ['response_template … and then A"', 'response_template … and then B"'],
        ),
        ([{"url": "http://a/v1"}, {"url": "http://b/v1"}], ["url http://a/v1", "url http://b/v1"]),
        (
            [{"url": "http://a"}, {"url": "http://a", "generation_params": {"temperature": 0.5}}],
            ["", "temperature 0.5"],
        ),
    ],
)
def test_a_list_shows_the_settings_that_vary_and_that_the_name_does_not_give(specs, expected):
    records = [record(number, fields) for number, fields in enumerate(specs)]
    assert list(differences(records).values()) == expected


def test_names_are_told_apart_by_version_and_failing_that_by_id():
    names = {"a_v1": "Smol", "a_v2": "Smol", "b_v1": "Smol", "c_v1": "c_v1"}
    assert list(distinct_names(names).values()) == ["Smol (a_v1)", "Smol v2", "Smol (b_v1)", "c_v1"]
