"""With the engine vllm, what it cannot do is refused before any weights are read."""

import os
import re

import pytest

from domain.deployment.engines import VLLM_MAX_BIASES, VLLM_VERSION
from tests.support.checkpoints import save_model

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DRY = {"dry_multiplier": 0.8}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def unserved(tmp_path_factory):
    attention = [[["global"], 2]]
    return save_model(tmp_path_factory.mktemp("neo"), "gpt_neo", attention_types=attention)


@pytest.fixture(scope="module")
def earlier(in_process, home, tiny, unserved):
    """Inactive submissions from when the engine was builtin. Their facts are cached."""
    with in_process(home) as platform:
        names = {
            "plain": platform.submit(tiny, evaluations=[]),
            "dry": platform.submit(tiny, params=DRY, evaluations=[]),
            "unserved": platform.submit(unserved, evaluations=[]),
        }
        for name in names.values():
            assert platform.settled(name)["status"] == "deployed"
        for name in names.values():
            platform.http.post(f"/models/{name}/deactivate").raise_for_status()
            platform.settled(name)
    return names


@pytest.fixture(scope="module")
def vllm(in_process, home, earlier):
    with in_process(home, PADDOCK_ENGINE="vllm") as platform:
        yield platform


@pytest.fixture(autouse=True)
def program(tmp_path, monkeypatch):
    """The `vllm` on the PATH. It prints its version, after a line of its log."""

    def install(version):
        (tmp_path / "bin" / "vllm").write_text(f"#!/bin/sh\necho INFO 0.1\necho {version}\n")
        (tmp_path / "bin" / "vllm").chmod(0o755)

    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    install(f"{VLLM_VERSION}+cu130")
    return install


def failure(platform, name):
    info = platform.settled(name)
    assert [stage["name"] for stage in info["stages"] if stage["name"] == "quantize"] == []
    return f"{info['failure']['cause']} {info['failure']['remedy']}"


def test_an_architecture_is_refused_at_inspection_although_its_facts_are_cached(vllm, unserved):
    said = failure(vllm, vllm.submit(unserved))
    assert f"is a GPTNeoForCausalLM, which vLLM {VLLM_VERSION} cannot serve" in said
    assert "set engine to builtin" in said


def test_another_version_of_vllm_gets_to_try(vllm, unserved, program):
    program("0.20.0")
    name = vllm.submit(unserved)
    assert vllm.settled(name)["failure"]["stage"] != "inspect"
    assert "Trying anyway" in vllm.log(name)


@pytest.mark.parametrize(
    ("model_type", "sizes", "said"),
    [
        ("llama", {"head_dim": 4}, "attention heads of size 4"),
        ("bloom", {}, "cannot load as s0 .* quantization fp8 or none"),
        ("qwen3_moe", EXPERTS, "have 64 inputs, and vLLM .* quantization fp8, q4 or none"),
    ],
)
def test_a_shape_or_format_without_a_kernel_is_refused_at_inspection(
    vllm, tmp_path, model_type, sizes, said
):
    model = save_model(tmp_path / "model", model_type, **sizes)
    assert re.search(said, failure(vllm, vllm.submit(model)))


def test_a_bias_for_a_token_that_the_model_lacks_is_refused_at_inspection(vllm, tiny):
    said = failure(vllm, vllm.submit(tiny, params={"logit_bias": {"512": -100}}))
    assert "names the token 512, but this model's ids end at 511" in said


@pytest.mark.parametrize(
    "params", [DRY, {"temperature": 2.5}, {"logit_bias": dict.fromkeys(range(VLLM_MAX_BIASES), 1)}]
)
def test_a_sampler_is_refused_at_submit_and_at_resubmit(vllm, tiny, earlier, params):
    spec = {"generation_params": params}
    for response in (
        vllm.http.post("/models/submit", json=spec | {"model_repo": str(tiny)}),
        vllm.http.post(f"/models/{earlier['plain']}/resubmit", json=spec),
    ):
        assert response.status_code == 422
        assert f"generation_params.{next(iter(params))}: " in response.text


@pytest.mark.parametrize(("which", "said"), [("dry", "has no DRY"), ("unserved", "cannot serve")])
def test_what_was_planned_for_the_other_engine_is_not_redeployed_or_blended(
    vllm, earlier, which, said
):
    name = earlier[which]
    for response in (
        vllm.http.post(f"/models/{name}/redeploy"),
        vllm.http.post("/models/submit_blend", json={"submissions": [earlier["plain"], name]}),
    ):
        assert response.status_code == 422
        assert f"{name}: " in response.text and said in response.text
    assert vllm.info(name)["status"] == "inactive"
