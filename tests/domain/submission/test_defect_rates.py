"""Defect rates, their intervals and their examples."""

import pytest

from domain.chat.conversation import Conversation
from domain.chat.defects import Defect
from domain.submission.defect_rates import DefectRates, Diagnosis

CHAT = Conversation().followed_by("user", "Hello?")
LOOP = (Defect.REPETITION,)


def rates(*replies, unchecked=None):
    diagnoses = [Diagnosis(key, CHAT, text, defects) for key, text, defects in replies]
    return DefectRates.of(diagnoses, "v", unchecked or {})


def test_a_reply_with_two_defects_counts_once_for_any():
    found = rates(("a", "x", (Defect.CUT_OFF, *LOOP)), ("b", "y", LOOP), ("c", "z", ()))
    assert (found.replies, found.any.count, found.any.rate) == (3, 2, pytest.approx(2 / 3))
    assert {name: rate.count for name, rate in found.found.items()} == {
        "repetition": 2,
        "cut_off": 1,
    }
    assert [each.text for each in found.by_defect[Defect.REPETITION].examples] == ["y", "x"]


def test_replies_in_one_conversation_give_a_wider_interval():
    apart = rates(*((str(n), "x", LOOP if n < 10 else ()) for n in range(20))).any
    together = rates(*((str(n // 5), "x", LOOP if n < 10 else ()) for n in range(20))).any
    assert together.low < apart.low < 0.5 < apart.high < together.high


def test_an_unchecked_defect_has_no_rate():
    found = rates(("a", "x", ()), unchecked={Defect.INCOHERENT: "No model."})
    assert (found.by_defect[Defect.INCOHERENT], found.by_defect[Defect.ECHO].rate) == (None, 0)


def test_a_long_example_keeps_both_ends():
    [example] = rates(("a", f"start {'x' * 5000} end", LOOP)).any.examples
    assert (example.text[:5], example.text[-3:], len(example.text)) == ("start", "end", 605)


@pytest.mark.parametrize(("defect", "warns"), [(Defect.INCOHERENT, True), (Defect.CUT_OFF, False)])
def test_only_nonsense_casts_doubt_on_the_family_friendly_score(defect, warns):
    assert bool(rates(("a", "x", (defect,)), ("b", "y", ())).score_warning) is warns
