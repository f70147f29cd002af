"""SmolLM2-135M, quantized. Only trained weights show how much accuracy quantization loses."""

import asyncio
from contextlib import closing

import pytest
import torch

from domain.chat.conversation import Conversation, ReplicaRequest
from domain.chat.params import GenerationParams
from domain.errors import LowFidelity
from gpu.engine.builtin import Engine
from gpu.quantize.calibration import held_out_tokens
from gpu.quantize.fidelity import compare, measure_fidelity
from gpu.replica import Replica
from tests.gpu.families.comparison import weights_only
from tests.support.artifacts import quantize
from tests.support.decoding import assert_transformers_agrees_with_the_engine, engine_logits


@pytest.fixture(scope="module")
def smollm_s0(smollm, tmp_path_factory):
    """The int8 artifact's folder and its manifest."""
    out = tmp_path_factory.mktemp("s0")
    return out, quantize(smollm, out)


def test_transformers_loads_the_s0_artifact_and_agrees_with_the_engine(smollm_s0):
    artifact, _ = smollm_s0
    assert_transformers_agrees_with_the_engine(artifact)


def test_the_s0_artifact_is_smaller(smollm, smollm_s0):
    _, manifest = smollm_s0
    assert manifest.facts.num_parameters == 134_515_008
    assert sum(manifest.files.values()) < 0.65 * (smollm / "model.safetensors").stat().st_size


@pytest.mark.slow
def test_the_s0_artifact_passes_the_gate(smollm, smollm_s0):
    artifact, _ = smollm_s0
    fidelity = measure_fidelity(smollm, artifact, lambda _: None)
    assert 0 < fidelity.mean_kl < 0.01
    with pytest.raises(LowFidelity, match="Resubmit with quantization none"):
        fidelity.check("s0", fidelity.mean_kl / 2)


@pytest.mark.slow
def test_the_q4_artifact_is_accurate_answers_correctly_and_agrees_with_transformers(
    smollm, tmp_path
):
    manifest = quantize(smollm, tmp_path, "q4")
    fidelity = measure_fidelity(smollm, tmp_path, lambda _: None)
    assert 0.02 < fidelity.mean_kl < 0.15  # Round-to-nearest gets 0.27.

    request = ReplicaRequest(
        conversation=Conversation().followed_by("user", "What is the capital of France?"),
        formatter=manifest.facts.chat_formatter,
        params=GenerationParams(temperature=0, max_output_tokens=32),
    )
    with closing(Engine(tmp_path)) as engine:
        assert "Paris" in asyncio.run(Replica(engine).answer(request)).model_output
    assert_transformers_agrees_with_the_engine(tmp_path)


@pytest.mark.slow
def test_the_fp8_artifact_passes_the_gate_and_agrees_with_transformers(smollm, tmp_path):
    quantize(smollm, tmp_path, "fp8")
    fidelity = measure_fidelity(smollm, tmp_path, lambda _: None)
    assert 0.02 < fidelity.mean_kl < 0.04  # The weights alone give 0.017.
    with pytest.raises(LowFidelity, match="Resubmit with quantization s0"):
        fidelity.check("fp8", fidelity.mean_kl / 2)
    with weights_only():
        assert_transformers_agrees_with_the_engine(tmp_path)


@pytest.mark.cuda
def test_cuda_agrees_with_the_cpu(smollm_s0):
    artifact, _ = smollm_s0
    tokens = held_out_tokens(artifact)[0, :48].tolist()
    on_gpu = engine_logits(artifact, tokens, device=torch.device("cuda"))
    assert compare(engine_logits(artifact, tokens), on_gpu).mean_kl < 0.01
