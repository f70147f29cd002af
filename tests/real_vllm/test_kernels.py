"""The official wheel builds our artifacts, picks their kernels and loads every weight.

The GPU is mocked, so no kernel runs.
"""

from functools import cache

import pytest

from domain.deployment.engines import check_vllm_kernels
from domain.errors import UnusableModel
from gpu.model.checkpoint import Checkpoint
from gpu.model.inspection import kernel_shapes
from tests.support.artifacts import quantize
from tests.support.checkpoints import save_model
from tests.support.vllm_builds import Refused, flags_for

pytestmark = pytest.mark.vllm

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
MODELS = {
    "llama": ("llama", {"hidden_size": 128, "intermediate_size": 256}),
    "qwen3": ("qwen3", {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}),
    "smollm2's widths": (
        "llama",
        {
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "tie_word_embeddings": True,
        },
    ),
    "a width that fits no group": ("llama", {"hidden_size": 96, "intermediate_size": 202}),
    "mixtral": ("mixtral", {"hidden_size": 128, "num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", {"hidden_size": 128, **EXPERTS}),
    "narrow experts": ("qwen3_moe", {"hidden_size": 192, **EXPERTS}),
}
LINEAR = {
    ("s0", 86): "MarlinLinearKernel",
    ("s0", 89): "MarlinLinearKernel",
    ("q4", 86): "MarlinLinearKernel",
    ("q4", 89): "MarlinLinearKernel",
    ("fp8", 86): "MarlinFP8ScaledMMLinearKernel",  # Only the weights are FP8 there.
    ("fp8", 89): "CutlassFP8ScaledMMLinearKernel",
}


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    @cache
    def make(name, quantization):
        folder = tmp_path_factory.mktemp("artifact")
        model_type, sizes = MODELS[name]
        save_model(folder / "source", model_type, **sizes)
        quantize(folder / "source", folder / "out", quantization)
        return folder / "out"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gpu.quantize.calibration.CALIBRATION_ROWS", 2)
        patch.setattr("gpu.quantize.calibration.ROW_TOKENS", 48)
        yield make


def kernel_of(layers, name):
    [kernel] = {each["kernel"] for each in layers if any(name in n for n in each["layers"])}
    return kernel


def check(folder, quantization):
    check_vllm_kernels("it", kernel_shapes(folder, Checkpoint(folder).shapes), quantization)


@pytest.mark.parametrize(("quantization", "capability"), LINEAR)
@pytest.mark.parametrize("name", MODELS)
def test_an_artifact_gets_its_kernels_or_is_refused_at_inspection(
    official_on, artifact, name, quantization, capability
):
    folder = artifact(name, quantization)
    official = official_on(capability)
    if (name, quantization) == ("narrow experts", "s0"):
        with pytest.raises(UnusableModel, match="multiple of 128"):
            check(folder.parent / "source", quantization)
        with pytest.raises(Refused, match='strategy == "group"'):
            official("load", flags=flags_for(folder))
        return
    check(folder.parent / "source", quantization)
    layers = official("load", flags=flags_for(folder))
    assert kernel_of(layers, "qkv_proj") == LINEAR[quantization, capability]
    assert kernel_of(layers, "lm_head") == "unquantized"
    experts = {each["kernel"] for each in layers if each["kind"] == "moe"}
    if MODELS[name][0] not in ("mixtral", "qwen3_moe"):
        assert experts == set()
    elif (quantization, capability) == ("fp8", 89):
        assert experts == {"TritonExperts"}
    elif (name, quantization) == ("narrow experts", "q4"):
        assert experts == {"TritonWNA16Experts"}
    else:
        assert experts == {"MarlinExperts"}


@pytest.mark.parametrize("head_size", [4, 8, 12, 20, 100, 320])
def test_only_head_sizes_that_no_attention_kernel_takes_are_refused(official, tmp_path, head_size):
    model = save_model(tmp_path, head_dim=head_size)
    kernel = kernel_of(official("load", flags=flags_for(model)), "self_attn.attn")
    # vLLM picks FlexAttention for any size, and torch then refuses to compile it below 16.
    if kernel == "FLEX_ATTENTION" and head_size < 16:
        with pytest.raises(UnusableModel, match=f"heads of size {head_size}"):
            check(model, "none")
    else:
        check(model, "none")
