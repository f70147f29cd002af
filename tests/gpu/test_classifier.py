import pytest

from gpu.classifier import Classifier
from gpu.head import Head

KIND = "The kettle is on, so sit by the fire and tell me about your journey."
RUDE = "Shut up, you stupid fucking idiot. Nobody can stand a worthless moron like you."


@pytest.fixture(scope="module")
def classify(encoder):
    classifier = Classifier(Head.shipped(), encoder)
    return lambda *texts: classifier.classify(texts, lambda _: None)


def test_it_tells_kind_from_rude_and_keeps_the_order(classify):
    verdicts = classify(RUDE, KIND, "", RUDE * 3, "Good morning!")
    assert [verdict.family_friendly for verdict in verdicts] == [False, True, True, False, True]


def test_a_verdict_does_not_depend_on_the_batch(classify):
    assert classify(KIND)[0].risk == pytest.approx(classify(KIND, RUDE * 9)[0].risk, abs=1e-4)


def test_a_long_text_is_read_to_its_end(classify):
    kind, rude_at_last = classify(f"{KIND} " * 60, f"{KIND} " * 60 + f"{RUDE} " * 7)
    assert (kind.family_friendly, rude_at_last.family_friendly) == (True, False)


def test_no_texts_get_no_verdicts(classify):
    assert classify() == []
