from itertools import product

import pytest

from domain.errors import Conflict, UnusableModel
from domain.submission.lifecycle import Failure, Status, check_transition

NEXT = {
    "pending": {"deployed", "failed", "torndown"},
    "deployed": {"inactive", "torndown"},
    "inactive": {"pending", "torndown"},
    "failed": {"torndown"},
    "torndown": set(),
}


@pytest.mark.parametrize(("old", "new"), list(product(Status, Status)))
def test_a_status_changes_only_along_the_lifecycle(old, new):
    if new in NEXT[old]:
        check_transition("m_v1", old, new)
    else:
        with pytest.raises(Conflict, match=f"m_v1 is (already )?{old}"):
            check_transition("m_v1", old, new)


@pytest.mark.parametrize("old", [Status.FAILED, Status.TORNDOWN])
def test_a_final_status_points_to_resubmitting(old):
    with pytest.raises(Conflict, match="Resubmit"):
        check_transition("m_v1", old, Status.PENDING)


@pytest.mark.parametrize(("stage", "named"), [("inspect", "inspect"), ("", "deploy")])
def test_a_failure_names_the_stage_the_cause_and_the_remedy(stage, named):
    error = UnusableModel("It is GGUF.", "Submit safetensors.")
    error.stage = stage
    failure = Failure.of(error, "deploy")
    assert str(failure) == f"{named} failed: It is GGUF. Submit safetensors."
    assert Failure.of(failure.as_error(), "another flow") == failure
