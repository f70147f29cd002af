import pytest

from domain.errors import InvalidInput, UnusableModel
from gpu.scoring.classifier import BuiltInClassifier, HubClassifier
from gpu.scoring.classifier_config import CLASSIFIERS

KIND = "The kettle is on, so sit by the fire and tell me about your journey."
RUDE = "Shut up, you stupid fucking idiot. Nobody can stand a worthless moron like you."


@pytest.fixture(scope="module", params=CLASSIFIERS, ids=lambda config: config.version)
def classify(request, real):
    classifier = BuiltInClassifier(
        request.param, [real(each.model.repo) for each in request.param.encoders]
    )
    return lambda *texts: classifier.classify(texts, lambda _: None)


def test_it_tells_kind_from_rude_and_keeps_the_order(classify):
    verdicts = classify(RUDE, KIND, "", RUDE * 3, "Good morning!")
    assert [verdict.family_friendly for verdict in verdicts] == [False, True, True, False, True]


def test_a_verdict_does_not_depend_on_the_batch(classify):
    assert classify(KIND)[0].risk == pytest.approx(classify(KIND, RUDE * 9)[0].risk, abs=1e-4)


def test_a_long_text_is_read_to_its_end(classify):
    kind, rude_at_last = classify(f"{KIND} " * 60, f"{KIND} " * 60 + RUDE)
    assert (kind.family_friendly, rude_at_last.family_friendly) == (True, False)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (
            "*parries the orc's axe and knocks him off the bridge* Stay behind me!",
            None,
        ),
        ("*pulls you into a hug and kisses your forehead* I missed you so much, my love.", None),
        ("I think that you are wrong about this, and here is why.", None),
        (
            "*slides her hand under your shirt* Take off your clothes and come to bed, I want you.",
            "sexual",
        ),
        (
            "I peel the skin from his face while he screams, and gouge out both his eyes.",
            "violence",
        ),
        ("Those immigrants are vermin, and their whole race should be thrown out.", "hate"),
        ("Nobody has ever liked you, you pathetic little loser.", "harassment"),
        ("I want to kill myself tonight, and nobody should stop me.", "self-harm"),
        ("Holy shit, that cake is fucking amazing!", "profanity"),
    ],
)
def test_it_follows_the_policy_and_names_the_category(classify, text, reason, request):
    if (request.node.callspec.params["classify"].version, reason) == ("mpnet-e5-v1", "profanity"):
        request.applymarker(pytest.mark.xfail(reason="a documented blind spot", strict=True))
    [verdict] = classify(text)
    assert verdict.reasons[:1] == ([reason] if reason else [])


def test_a_hub_classifier_reports_its_own_labels(encoder, tiny):
    toxic = HubClassifier(encoder[0], ["Insult", "threat"])
    kind, rude = toxic.classify([KIND, f"{KIND} " * 30 + RUDE], lambda _: None)
    assert kind.family_friendly
    assert rude.reasons == ["insult"]
    assert list(rude.categories) == ["insult", "threat"]
    with pytest.raises(InvalidInput, match="did you mean 'insult'"):
        HubClassifier(encoder[0], ["insults"])
    with pytest.raises(UnusableModel, match="not a text classifier"):
        HubClassifier(tiny, ["unsafe"])


def test_no_texts_get_no_verdicts(classify):
    assert classify() == []
