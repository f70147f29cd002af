from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from domain.errors import StorageError, UnusableModel
from services.submissions import placement
from tests.support.homes import home_with_a_submission


@pytest.fixture(scope="module")
def home(tmp_path_factory, tiny):
    return home_with_a_submission(tmp_path_factory.mktemp("home"), tiny)


@pytest.mark.parametrize(
    ("profile", "gpu", "memory", "disk", "error", "said"),
    [
        ("s0", None, 16, 30, None, ""),
        ("s0", None, 6, 30, UnusableModel, "over 7.5 GB of memory, and this machine has 6 GB"),
        ("none", None, 16, 30, UnusableModel, "over 28 GB of memory"),
        ("s0", 6, 64, 30, UnusableModel, "the GPU has 6 GB"),
        ("q4", 6, 4, 30, None, ""),
        ("s0", None, 16, 20, StorageError, "needs 21.5 GB of disk, and 20 GB are free"),
    ],
)
def test_a_7b_model_is_refused_by_a_machine_that_cannot_hold_it(
    home, monkeypatch, profile, gpu, memory, disk, error, said
):
    context, submission = home
    small = submission.plan.model
    changes = {
        "facts": small.facts.model_copy(update={"num_parameters": 7e9, "s0_bytes": 7.5e9}),
        "source": small.source.model_copy(update={"repo": "big/model", "key": "source-big"}),
        "quantization": profile,
    }
    plan = submission.plan.model_copy(update={"model": small.model_copy(update=changes)})
    monkeypatch.setattr(placement, "_gpu_bytes", lambda: gpu and gpu * 1e9)
    monkeypatch.setattr(placement.machine, "memory", lambda: memory * 1e9)
    monkeypatch.setattr(placement.shutil, "disk_usage", lambda _: SimpleNamespace(free=disk * 1e9))
    with pytest.raises(error, match=said) if error else nullcontext():
        placement.check_machine_holds(context, plan)
