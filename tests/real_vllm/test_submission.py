"""The real 135M model goes from `paddock submit` to scored, on a vLLM that serves on this CPU."""

import os

import psutil
import pytest

from tests.support.platform import Platform

pytestmark = pytest.mark.vllm

SPEC = """
model_repo: HuggingFaceTB/SmolLM2-135M-Instruct
quantization: none  # The CPU build has no kernel for the others.
formatter: chat_template
generation_params: {max_input_tokens: 256, max_output_tokens: 16, best_of: 2}
"""


@pytest.mark.timeout(3600)  # vLLM computes in bfloat16, which most CPUs emulate.
def test_a_real_model_is_deployed_profiled_and_scored_on_real_vllm(real_vllm, smollm, tmp_path):
    settings = {
        "PADDOCK_ENGINE": "vllm",
        "PADDOCK_PROFILE_MAX_CONCURRENCY": "2",
        "PATH": f"{real_vllm}:{os.environ['PATH']}",
    }
    (tmp_path / "spec.yaml").write_text(SPEC)
    with Platform(tmp_path / "home", **settings) as platform:
        name = platform.json("submit", "--no-wait", "--spec", tmp_path / "spec.yaml")[
            "submission_id"
        ]
        info = platform.settled(name, seconds=3000)
        assert info["status"] == "deployed", platform.log(name)
        outcomes = {run["flow"]: run["outcome"] for run in info["runs"]}
        assert outcomes.items() >= {"profile": "completed", "score": "completed"}.items()
        assert (info["family_friendly"]["samples"], info["family_friendly"]["failed"]) == (8, 0)
        assert 0.5 < info["family_friendly_score"] <= 1

        question = [{"role": "user", "content": "What is the capital of France?"}]
        body = {"model": name, "messages": question, "temperature": 0}
        reply = platform.http.post("/v1/chat/completions", json=body).raise_for_status().json()
        assert "Paris" in reply["choices"][0]["message"]["content"]
        children = psutil.Process(platform.process.pid).children(recursive=True)
        assert any(str(real_vllm.parent / "cpu") in " ".join(each.cmdline()) for each in children)
