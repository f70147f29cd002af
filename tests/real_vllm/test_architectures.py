"""Our list of architectures, and our artifacts of them, against the official wheel."""

from contextlib import nullcontext

import pytest

from domain.deployment.engines import (
    VLLM_ARCHITECTURES,
    VLLM_ONLY_QUANTIZATIONS,
    vllm_architectures,
)
from scripts.list_vllm_architectures import ARCHITECTURES, HEADER, failure, save_artifact
from tests.gpu.families.adjustments import ADJUSTMENTS
from tests.gpu.families.tiny import save_family
from tests.support.artifacts import quantize
from tests.support.vllm_builds import Refused, flags_for

pytestmark = pytest.mark.vllm


def test_our_list_has_all_that_the_registry_lists_and_nothing_that_it_refuses(official):
    assert VLLM_ARCHITECTURES.read_text().startswith(HEADER)
    found = official("registered", architectures=ARCHITECTURES)
    listed = {ARCHITECTURES[name] for name in found if found[name] == "listed"}
    fallback = {ARCHITECTURES[name] for name in found if found[name] == "fallback"}
    assert listed <= vllm_architectures() <= listed | fallback
    assert found["gpt_neo"] is None


@pytest.mark.parametrize(
    ("model_type", "is_served"),
    [
        ("helium", True),
        ("persimmon", True),  # vLLM has removed its own code for this one and the next two.
        ("mamba", False),
        ("jamba", False),
        ("mllama", False),  # That backend needs a processor even for text alone.
    ],
)
def test_our_list_knows_what_the_transformers_backend_loads(official, model_type, is_served):
    assert (failure(official, model_type, save_artifact) is None) == is_served
    assert (ARCHITECTURES[model_type] in vllm_architectures()) == is_served


@pytest.mark.parametrize(
    "model_type", ["gemma2", "gemma3", "mistral3", "phi3", "qwen2", "qwen3_5", "qwen3_vl"]
)
def test_vllm_loads_the_artifact_of_a_common_family_or_wrapper(official, tmp_path, model_type):
    save_family(tmp_path / "source", model_type, **ADJUSTMENTS.get(model_type, {}))
    manifest = quantize(tmp_path / "source", tmp_path / "s0")
    assert manifest.facts.architecture in vllm_architectures()
    layers = official("load", flags=flags_for(tmp_path / "s0"))
    assert "MarlinLinearKernel" in {each["kernel"] for each in layers}


LATENT = {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "kv_lora_rank": 512}
WIDE = {"hidden_size": 256, "moe_intermediate_size": 128}
# Sizes that vLLM has kernels for, and keys that it reads and that the published configs have.
REALISTIC = {
    "gemma4": {"head_dim": 64, "global_head_dim": 128},
    "gpt_oss": {"hidden_size": 256, "head_dim": 64},
    "deepseek_v3": WIDE | LATENT | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "lfm2": {"block_dim": 64, "block_ff_dim": 128, "conv_dim": 64},
    "falcon": {"ffn_hidden_size": 256},
}


@pytest.mark.parametrize("model_type", REALISTIC)
def test_vllm_loads_a_family_that_needs_realistic_sizes(
    official, tmp_path, monkeypatch, model_type
):
    monkeypatch.setattr("tests.gpu.families.tiny.MAX_PARAMETERS", 10**8)
    adjustments = dict(ADJUSTMENTS.get(model_type, {}))
    text = dict(adjustments.pop("text", {})) | REALISTIC[model_type]
    quantize(save_family(tmp_path / "source", model_type, text, **adjustments), tmp_path / "s0")
    layers = official("load", flags=flags_for(tmp_path / "s0"))
    assert "MarlinLinearKernel" in {each["kernel"] for each in layers}


@pytest.mark.parametrize("quantization", ["none", "s0", "fp8"])
@pytest.mark.parametrize("model_type", ["bloom", "gemma3n_text", "hrm_text"])
def test_the_quantizations_that_we_refuse_do_not_load(official, tmp_path, model_type, quantization):
    save_family(tmp_path / "source", model_type)
    facts = quantize(tmp_path / "source", tmp_path / "out", quantization).facts
    loads = quantization in VLLM_ONLY_QUANTIZATIONS[facts.architecture]
    with nullcontext() if loads else pytest.raises(Refused):
        official("load", flags=flags_for(tmp_path / "out"))
