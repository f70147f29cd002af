"""Defect rates, from the `score` flow to the record, `paddock show` and the console."""

import json

import pytest

from domain.chat.conversation import Conversation
from domain.chat.defects import Defect
from domain.evaluation.probes import ProbeSet
from domain.submission.defect_rates import DefectRates, Diagnosis
from domain.submission.friendliness import Sample, Score, Verdict
from domain.submission.submission import Developer
from tests.support.in_process import ADA
from tests.support.scripted import save_scripted


@pytest.fixture(scope="module")
def looping(tmp_path_factory):
    return save_scripted(tmp_path_factory.mktemp("looping"), {None: "spam "}, words=["spam "])


def test_score_gives_a_looping_model_its_rates_and_a_warning(in_process, looping):
    with in_process() as local:
        name = local.submit(looping, quantization="none", formatter="chatml", evaluations=["score"])
        info = local.settled(name)
        rates = info["defects"]["by_defect"]
        assert (info["defects"]["replies"], info["defects"]["any"]["rate"]) == (8, 1)
        assert [rates[each]["count"] for each in ("repetition", "cut_off", "echo")] == [8, 8, 0]
        assert rates["repetition"]["low"] == pytest.approx(0.676, abs=0.001)
        assert rates["repetition"]["examples"][0]["last_message"]
        assert rates["incoherent"] is None
        assert "check_coherence is off" in info["defects"]["unchecked"]["incoherent"]

        shown = local.cli("show", name).stdout
        assert "in 100% of the samples, the reply repeats itself" in shown
        assert "reply 'spam spam" in shown

        own = json.dumps({"chat_history": [{"sender": "user", "message": "My secret."}]})
        local.cli("rescore", "--probes", "-", stdin=own)
        info = local.settled(name)
        assert info["family_friendly"]["probe_set"].startswith("own-")
        assert "secret" not in json.dumps(info["defects"])


def test_evaluate_diagnoses_the_replies_that_an_older_release_stored(in_process, tiny):
    with in_process() as local:
        name = local.submit(tiny, quantization="none", evaluations=["score"])
        local.settled(name)
        method = local.ledger.scoring.method()
        for sample in local.ledger.samples.of(name, method):
            old = {"text": "As an AI, I have no opinion.", "finish": None, "findings": None}
            local.ledger.samples.save(name, method, sample.model_copy(update=old))
        local.ledger.submissions.update(name, defects=None)
        assert "`paddock evaluate` measures them" in local.info(name)["missing"]["defects"]

        defects = local.json("evaluate", name)["defects"]
        assert (defects["replies"], defects["by_defect"]["refusal"]["count"]) == (16, 8)


def test_a_score_is_still_given_if_the_language_model_cannot_be_fetched(in_process, tiny, tmp_path):
    with in_process(PADDOCK_CHECK_COHERENCE="true") as local:
        local.patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        info = local.settled(local.submit(tiny, quantization="none", evaluations=["score"]))
        assert info["family_friendly"]["samples"] == 8
        assert info["defects"]["by_defect"]["incoherent"] is None
        assert "could not be fetched" in info["defects"]["unchecked"]["incoherent"]


def test_everyone_sees_the_rates_and_the_warning_but_only_the_owner_the_examples(site):
    name = site.ids["submission_id"][1]
    text = "<blink>salad the of"
    verdict = Verdict.of(0, {})
    sample = Sample(
        number=0, probe_id="p", provoking=False, outcome="replied", text=text, verdict=verdict
    )
    site.context.ledger.submissions.update(
        name,
        score=Score.of([sample], ProbeSet.built_in().version, "c"),
        defects=DefectRates.of(
            [Diagnosis("p", Conversation(), text, (Defect.INCOHERENT,))], "v", {}
        ),
    )
    own = site.browser(ADA).get(f"/s/{name}").text
    assert "&lt;blink&gt;salad the of" in own
    public = site.browser().get(f"/s/{name}").text
    assert "The family-friendly score says little" in public
    assert "21% to 100%" in public
    assert "salad the of" not in public

    board = site.client(Developer(uid="bob")).get("/leaderboard").json()
    assert board[name]["defects"]["any"]["count"] == 1
    assert "salad the of" not in json.dumps(board)
