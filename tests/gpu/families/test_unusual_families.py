"""One family for each special case. scripts/walk_families.py tries them all."""

import pytest

from domain.errors import UnusableModel
from gpu.device import device
from tests.gpu.families.trial import NOT_LOADED, PARTLY, SERVED, try_family
from tests.support.artifacts import inspect
from tests.support.checkpoints import edit_config, save_model


@pytest.mark.skipif(device().type != "cpu", reason="its tolerances are float32's")
@pytest.mark.parametrize(
    ("family", "expected"),
    [
        pytest.param("bamba", SERVED, id="needs position ids"),
        pytest.param("falcon_mamba", NOT_LOADED, id="cannot continue a prompt"),
        pytest.param("minimax", SERVED, id="has no standard cache"),
        pytest.param("rwkv", NOT_LOADED, id="rescales its weights"),
        pytest.param("cohere2_vision", SERVED, id="differs from its text model"),
        pytest.param("llava_onevision1_5", SERVED, id="renames its text model's tensors"),
        pytest.param("inkling2_text", NOT_LOADED, id="has its own prefix and endings"),
        pytest.param("deepseek_v4", PARTLY, id="subclasses nn.Linear"),
    ],
)
def test_an_unusual_family_is_served_as_transformers_runs_it(tmp_path, family, expected):
    assert try_family(family, tmp_path).splitlines()[0] == expected


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("idefics", "needs an image with each prompt"),
        ("shieldgemma2", "an image classifier"),
        ("moshi", "an audio model"),
        ("ernie4_5_vl_moe", "text and vision experts together"),
    ],
)
def test_a_family_that_cannot_chat_is_refused_for_what_it_is(tmp_path, model_type, cause):
    save_model(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(UnusableModel, match=cause):
        inspect(edit_config(tmp_path, model_type=model_type))
