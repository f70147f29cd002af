import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from domain.chat.params import GenerationParams
from gpu.engine.dry import dry_penalties


def penalties(text, **params):
    """Each word of the text is a token. A repeat of the allowed length costs 1, then 2, 4, ..."""
    words = sorted(set(text.split(" ")))
    context = np.array([words.index(word) for word in text.split(" ")])
    params = GenerationParams(**{"dry_multiplier": 1, "dry_base": 2} | params)
    found = dry_penalties(context, params, words.__getitem__)
    return {words[token]: penalty for token, penalty in found.items()}


@pytest.mark.parametrize(
    ("text", "params", "expected"),
    [
        # llama.cpp's worked example: `c` would extend a repeat of 3, `y` of 2, and `b` of 1.
        ("a b c c b c y a b c", {"dry_allowed_length": 1}, {"c": 4, "y": 2, "b": 1}),
        ("a b c c b c y a b c", {}, {"c": 2, "y": 1}),
        ("a b c d a b c", {"dry_multiplier": 0.8, "dry_base": 1.75}, {"d": 0.8 * 1.75}),
        ("a b c d a b c", {"dry_allowed_length": 4}, {}),
        ("a b c d a b c", {"dry_penalty_last_n": 6}, {"d": 1}),
        ("a b c d a b c", {"dry_penalty_last_n": 5}, {}),
        ("a b c d a b c", {"dry_penalty_last_n": -1}, {"d": 2}),
        ("a", {}, {}),
        ("a a a a", {}, {"a": 2}),
        # A repeat does not reach back over a breaker, and a breaker is never penalized.
        ("a : b c d a : b c", {}, {"d": 1}),
        ("a : b c d a : b c", {"dry_sequence_breakers": []}, {"d": 4}),
        ("a b : d a b :", {}, {}),
        ("a b c \n a b c", {}, {}),
        ('a ."" b c d a ."" b c', {}, {"d": 1}),
        ("a b c .\n a b c", {}, {}),
        ("Ma ren b c d Ma ren b c", {"dry_sequence_breakers": ["Maren"]}, {"d": 1}),
        ("Ka ren b c d Ka ren b c", {"dry_sequence_breakers": ["Maren"]}, {"d": 4}),
    ],
)
def test_a_token_that_would_extend_a_repeat_is_penalized_by_its_length(text, params, expected):
    assert penalties(text, **params) == pytest.approx(expected)


@given(st.text("aab:", min_size=1, max_size=40), st.integers(1, 3))
def test_the_penalties_follow_the_definition(text, allowed):
    expected = {
        token: 2 ** (length - allowed)
        for length in range(allowed, len(text))
        for token in "ab"
        if ":" not in text[-length:] and text[-length:] + token in text
    }
    assert penalties(" ".join(text), dry_allowed_length=allowed) == expected


def test_the_penalty_stays_finite_in_a_context_that_is_all_one_repeat():
    assert penalties(" ".join("ab" * 16_384)) == {"a": 2**50}
    assert penalties(" ".join("ab" * 16_384), dry_base=10) == {"a": 1e30}
