"""The spec's `evaluations`."""

import pytest

from domain.errors import InvalidInput
from domain.submission.blend import BlendSpec
from domain.submission.spec import Spec
from paddock.console import spec_form
from tests.support.platform import HELLO, until


def flows_run(info):
    return {run["flow"] for run in info["runs"]} - {"deploy", "quantize", "teardown"}


def test_skipped_evaluations_run_only_on_request_and_do_not_evade_the_floor(in_process, tiny):
    with in_process(PADDOCK_FRIENDLY_FLOOR="0.000001") as local:
        bare = local.submit(tiny, quantization="none", evaluations=[])
        scored = local.submit(tiny, quantization="none", evaluations=["score"])
        assert flows_run(local.settled(scored)) == {"score"}
        local.start_by_hand("reconcile")
        info = local.settled(bare)
        assert (info["status"], info["evaluations"], flows_run(info)) == ("deployed", [], set())
        assert info["missing"]["latencies"] == "the spec's evaluations skip profile"
        assert info["missing"]["family_friendly_score"] == "the spec's evaluations skip score"
        assert "stays out of the arena" in local.log(bare)

        body = {"submissions": [bare, scored], "evaluations": []}
        blend = local.http.post("/models/submit_blend", json=body).json()["submission_id"]
        assert flows_run(local.settled(blend)) == set()

        refused = local.http.post("/battles", json=HELLO)
        assert (refused.status_code, "paddock evaluate" in refused.text) == (409, True)
        evaluated = local.json("evaluate", bare)
        assert flows_run(evaluated) == {"profile", "score"}
        until(lambda: local.http.post("/battles", json=HELLO).is_success)


@pytest.mark.parametrize("chosen", [[], ["profile"], ["score"], ["score", "profile"]])
def test_evaluations_survive_the_form_and_a_resubmission(chosen):
    spec = Spec(model_repo="o/m", evaluations=chosen)
    assert spec.evaluations == tuple(sorted(chosen))
    assert spec_form.read(spec_form.fields_of(spec))[0].evaluations == spec.evaluations
    assert spec.with_overrides({"model_name": "x"}).evaluations == spec.evaluations
    assert "evaluations" not in spec.with_overrides({"evaluations": None}).model_dump()


@pytest.mark.parametrize(
    ("value", "message"),
    [(["scores"], "did you mean 'score'"), ("none", "should be a list"), ([{}], "unknown")],
)
def test_a_wrong_evaluation_is_named(value, message):
    with pytest.raises(InvalidInput, match=message):
        BlendSpec.parse({"submissions": ["a", "b"], "evaluations": value})
