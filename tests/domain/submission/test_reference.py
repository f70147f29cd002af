"""Figures from five real Chaiverse records, which our rules must give too."""

from datetime import UTC, datetime

import pytest

from domain.deployment.latency import Level, StressCheck, throughput_at
from domain.ids import submission_id
from domain.submission.friendliness import share
from domain.submission.lifecycle import Status
from domain.submission.record import Thresholds
from domain.submission.record_rules import ineligible_reason, make_record, model_size, pacific_date
from domain.submission.spec import Spec
from domain.submission.submission import ADMIN, Submission

CSFS = "ChaiML/csfs-v3-dpo-lora-lr1e5b01"
LINEAR = "ChaiML/4d70-c13f-linear-w01"
NEMO = "ChaiML/nemo-comm-2alinear-albert"
VINGT = "zonemercy/Vingt-Deux-v0-1e5"
UWU = "juvi21/UwU-8B"

# What each submission set to something other than our defaults.
SPECS = {
    CSFS: {
        "generation_params": {
            "top_k": 80,
            "stopping_words": ["You:", "\n", "</s>", "####"],
            "max_input_tokens": 2048,
        },
        "formatter": {
            "memory_template": "{bot_name}'s persona: {memory}",
            "prompt_template": "",
            "user_template": "You: {message}\n",
            "response_template": "####\n{bot_name}:",
            "truncate_by_message": True,
        },
    },
    LINEAR: {
        "generation_params": {
            "temperature": 0.85,
            "min_p": 0.05,
            "top_k": 80,
            "presence_penalty": 0.08,
            "frequency_penalty": 0.08,
            "stopping_words": ["<|im_start|>", "<|im_end|>", "###", "\n", "</s>"],
            "max_input_tokens": 1800,
            "max_output_tokens": 74,
        },
        "formatter": {"memory_template": "", "prompt_template": "", "truncate_by_message": True},
    },
    NEMO: {
        "generation_params": {"stopping_words": ["\n", "<|eot_id|>", "<|end_of_text|>"]},
        "formatter": {
            "memory_template": "",
            "prompt_template": "",
            "response_template": "### Response:\n{bot_name}:",
        },
    },
    VINGT: {
        "generation_params": {
            "temperature": 1.1235,
            "min_p": 0.08,
            "top_k": 80,
            "stopping_words": [
                "\n",
                "</s>",
                "####",
                "Bot:",
                "User:",
                "You:",
                "<|im_end|>",
                "<|eot_id|>",
            ],
            "best_of": 1,
        },
        "formatter": {"memory_template": "", "prompt_template": ""},
    },
    UWU: {
        "generation_params": {
            "temperature": 1.21,
            "min_p": 0.1,
            "stopping_words": [
                "\n",
                "<|end_header_id|>,",
                "<|eot_id|>,",
                "\n\n{user_name}",
                "You:",
                "\n\n",
            ],
            "max_input_tokens": 512,
            "best_of": 16,
        },
        "formatter": {
            "memory_template": "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n"
            "{bot_name}'s Persona: {memory}\n\n",
            "prompt_template": "{prompt}<|eot_id|>",
            "bot_template": "<|start_header_id|>assistant<|end_header_id|>\n\n"
            "{bot_name}: {message}<|eot_id|>",
            "user_template": "<|start_header_id|>user<|end_header_id|>\n\n"
            "{user_name}: {message}<|eot_id|>",
            "response_template": "<|start_header_id|>assistant<|end_header_id|>\n\n{bot_name}:",
        },
        "reward_repo": "Jellywibble/gpt2_xl_pairwise_89m_step_347634",
    },
}


@pytest.mark.parametrize(
    ("repo", "version", "expected"),
    [
        (CSFS, 2, "chaiml-csfs-v3-dpo-lora-_4764_v2"),
        (LINEAR, 1, "chaiml-4d70-c13f-linear-w01_v1"),
        (VINGT, 36, "zonemercy-vingt-deux-v0-1e5_v36"),
        (UWU, 2, "juvi21-uwu-8b_v2"),
    ],
)
def test_ids_match(repo, version, expected):
    assert submission_id(repo, version) == expected


@pytest.mark.parametrize(
    ("mean_latencies", "expected"),
    [
        ({1: 2.1354, 3: 3.5879, 5: 4.9208, 6: 5.6440, 10: 8.5791}, 0.86),
        ({1: 1.3663, 4: 2.4452, 5: 2.8497, 8: 3.9777, 10: 4.8114, 12: 5.5744, 15: 6.7846}, 1.96),
        ({1: 2.5106, 3: 3.4837, 5: 4.2232, 6: 4.6769, 8: 5.4831, 10: 6.2477}, 0.97),
    ],
)
def test_throughput_at_3p7_seconds_matches(mean_latencies, expected):
    levels = [Level.of(clients, [mean] * clients, mean) for clients, mean in mean_latencies.items()]
    assert throughput_at(levels, 3.7) == expected


@pytest.mark.parametrize(
    ("latencies", "percentiles", "mean"),
    [
        (
            [2.02878, 1.75151, 1.75059, 1.68773, 1.6751],
            "1.6776 1.6802 1.6852 1.7003 1.7255 1.7506 1.7510 1.7513 1.8070 1.9179 1.9733 2.0177",
            1.7787,
        ),
        (
            [1.71002, 1.4429, 1.25044, 1.33802, 1.51962],
            "1.2680 1.2855 1.3205 1.3590 1.4009 1.4429 1.4736 1.5043 1.5577 1.6339 1.6719 1.7024",
            1.4522,
        ),
        (
            [3.20862, 3.4663, 1.84308, 1.95399, 1.33686],
            "1.4381 1.5393 1.7418 1.8653 1.9096 1.9540 2.4558 2.9577 3.2602 3.3632 3.4148 3.4560",
            2.3618,
        ),
    ],
)
def test_stress_check_statistics_match(latencies, percentiles, mean):
    ranks = (5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)
    expected = dict(zip(ranks, map(float, percentiles.split()), strict=True))
    check = StressCheck.of(latencies)
    assert check.percentiles == pytest.approx(expected, abs=1e-4)
    assert check.mean == pytest.approx(mean, abs=1e-4)


@pytest.mark.parametrize(
    ("timestamp", "day"),
    [
        ("2025-10-15T00:31:26+00:00", "2025-10-14"),
        ("2025-10-07T06:29:27+00:00", "2025-10-06"),
        ("2024-10-01T20:08:21+00:00", "2024-10-01"),
        ("2024-09-24T10:01:33+00:00", "2024-09-24"),
    ],
)
def test_pacific_dates_match(timestamp, day):
    assert str(pacific_date(datetime.fromisoformat(timestamp))) == day


@pytest.mark.parametrize(
    ("friendly", "score", "error"),
    [(2466, 0.4932, 0.007070413849273605), (2592, 0.5184, 0.007066278228317931)],
)
def test_standard_errors_of_5000_replies_match(friendly, score, error):
    found = share([[True]] * friendly + [[False]] * (5000 - friendly))
    assert (found.score, found.standard_error) == pytest.approx((score, error), rel=1e-9)


@pytest.mark.parametrize(
    ("parameters", "size"),
    [(24_096_691_200, "24B"), (12_772_070_400, "13B"), (22_247_282_688, "22B")],
)
def test_model_sizes_match(parameters, size):
    assert model_size(parameters) == size


@pytest.mark.parametrize(
    ("repo", "group"),
    [
        (CSFS, "ChaiML/csfs-v3-dpo-lora-"),
        (LINEAR, "ChaiML/4d70-c13f-linear-"),
        (NEMO, "ChaiML/nemo-comm-2alinea"),
        (VINGT, "zonemercy/Vingt-Deux-v0-"),
    ],
)
def test_model_groups_match(repo, group):
    assert make_record(torn_down(repo), Thresholds()).model_group == group


def torn_down(repo, **fields):
    spec, now = Spec.parse({"model_repo": repo, **fields}), datetime.now(UTC)
    return Submission(
        id="m_v1", developer=ADMIN, timestamp=now, spec=spec, status=Status.TORNDOWN, attempt=1
    )


@pytest.mark.parametrize(
    ("repo", "battles", "reason"),
    [
        (CSFS, 6001, None),
        (LINEAR, 6226, "max_output_tokens!=64"),
        (NEMO, 3180, "num_battles<5000"),
        (VINGT, 3348, "num_battles<5000"),
    ],
)
def test_ineligible_reasons_match(repo, battles, reason):
    assert ineligible_reason(torn_down(repo, **SPECS[repo]), battles, Thresholds()) == reason


@pytest.mark.parametrize("repo", SPECS)
def test_real_specs_are_accepted_unchanged(repo):
    read = Spec.parse({"model_repo": repo, **SPECS[repo]}).model_dump(exclude_unset=True)
    assert read == {"model_repo": repo, **SPECS[repo]}
