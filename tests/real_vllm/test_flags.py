"""The arguments of `vllm serve`, through the official wheel's parser and configuration."""

import json
from pathlib import Path

import pytest

from domain.deployment.engines import VLLM_VERSION
from domain.deployment.vllm_sizing import Sizing
from gpu.engine.remote import SERVED_NAME
from gpu.engine.vllm.flags import ENVIRONMENT, SLEEP_ENVIRONMENT, serve_flags
from tests.support.checkpoints import save_model
from tests.support.vllm_builds import Refused, flags_for

pytestmark = pytest.mark.vllm


def test_the_wheel_is_the_pinned_one_and_knows_our_variables(official):
    found = official("installation")
    assert found["version"] == VLLM_VERSION
    ours = {name for name in ENVIRONMENT | SLEEP_ENVIRONMENT if name.startswith("VLLM_")}
    assert ours <= set(found["variables"])


@pytest.mark.parametrize(("length", "expected"), [(512, 512), (None, 2048)])
@pytest.mark.parametrize("sleep_mode", [False, True])
def test_each_flag_has_its_effect(official, tmp_path, length, expected, sleep_mode):
    model = save_model(tmp_path)
    (model / "generation_config.json").write_text(json.dumps({"temperature": 0.1, "top_k": 3}))
    flags = serve_flags(model, Path("/run/engine.sock"), Sizing(length, 0.437), sleep_mode)
    assert official("settings", flags=flags) == {
        "socket": "/run/engine.sock",
        "name": SERVED_NAME,
        "max_length": expected,
        "memory_share": 0.437,
        "prefix_caching": True,
        "sleep_mode": sleep_mode,
        "sampling_defaults": {},
    }


def test_a_model_that_names_no_context_length_gets_the_planned_one(official, tmp_path):
    """Left to itself, vLLM would assume 2,048 tokens."""
    model = save_model(tmp_path, "bloom")
    config = json.loads((model / "config.json").read_text())
    del config["max_position_embeddings"]
    (model / "config.json").write_text(json.dumps(config))
    assert official("settings", flags=flags_for(model))["max_length"] == 32_768


def test_the_parser_refuses_a_flag_that_it_does_not_know(official, tiny):
    with pytest.raises(Refused, match="SystemExit: 2"):
        official("settings", flags=[*flags_for(tiny), "--no-such-flag"])
