import re

import pytest

from domain.ids import content_key, submission_id


@pytest.mark.parametrize(
    ("repo", "expected"),
    [
        ("Owner/My_Model.v2", "owner-my-model-v2_v3"),
        ("/data/models/Tiny Chat", "tiny-chat_v3"),
        ("/data/模型", "model_v3"),
        ("o/" + "m" * 27, "o-" + "m" * 27 + "_v3"),  # exactly 32
    ],
)
def test_an_id_is_the_slug_and_the_version(repo, expected):
    assert submission_id(repo, 3) == expected


@pytest.mark.parametrize("version", [1, 10, 569])
def test_a_long_id_is_cut_to_32_characters(version):
    name = submission_id("o/" + "m" * 28, version)
    assert len(name) == 32
    assert re.fullmatch(rf"o-m+_\d{{1,5}}_v{version}", name)


def test_the_hash_is_of_the_repo_as_spelled():
    assert submission_id("o/" + "m" * 40, 1) != submission_id("O/" + "m" * 40, 1)


def test_only_equal_parts_share_a_content_key():
    assert content_key("k", {"a": 1, "b": 2}) == content_key("k", {"b": 2, "a": 1})
    assert content_key("k", "ab", "c") != content_key("k", "a", "bc")


def test_a_content_key_is_a_valid_kubernetes_name():
    assert re.fullmatch("[a-z][a-z0-9-]{0,61}[a-z0-9]", content_key("replica", "7B/Ü" * 50))
