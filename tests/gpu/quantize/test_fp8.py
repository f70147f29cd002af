"""The fp8 quantization, against compressed-tensors' own code and transformers."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle import forward
from compressed_tensors.quantization.utils import calculate_qparams, compute_dynamic_scales_and_zp

from gpu.model.lazy_model import LazyModel
from gpu.model.packing import FP8, round_activations, round_to_fp8
from gpu.quantize.calibration import held_out_tokens
from gpu.quantize.fidelity import compare, measure_fidelity
from tests.gpu.families.adjustments import ADJUSTMENTS
from tests.gpu.families.comparison import config_of, weights_only
from tests.gpu.families.tiny import edit_tensors, load_reference, save_family, stored_tensors
from tests.support.artifacts import quantize
from tests.support.checkpoints import edit_config, save_model
from tests.support.decoding import CPU, engine_logits, reference

PRESET = preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])


@pytest.fixture(scope="module")
def artifact(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("fp8")
    quantize(tiny, out, "fp8")
    return out


def no_report(_):
    pass


def test_the_config_is_compressed_tensors_fp8_dynamic(artifact):
    config = QuantizationConfig.model_validate(config_of(artifact)["quantization_config"])
    [group] = config.config_groups.values()
    assert (group.weights, group.input_activations) == (PRESET.weights, PRESET.input_activations)
    assert (config.format, config.ignore) == ("float-quantized", ["lm_head"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_are_rounded_as_compressed_tensors_rounds_them(dtype):
    torch.manual_seed(0)
    weight = torch.randn(40, 70).to(dtype)
    ends = weight.amin(1, keepdim=True), weight.amax(1, keepdim=True)
    scale, _ = calculate_qparams(*ends, PRESET.weights)
    values = forward.quantize(weight.float(), scale.float(), None, PRESET.weights, FP8)
    ours = round_to_fp8(weight)
    assert torch.equal(ours.scale, scale)
    assert torch.equal(ours.values.float(), values.float())


def test_activations_are_rounded_as_compressed_tensors_rounds_them():
    torch.manual_seed(0)
    x = torch.randn(2, 9, 70) * 10 ** torch.arange(-2.0, 7)[:, None]
    scale, _ = compute_dynamic_scales_and_zp(x, PRESET.input_activations, None)
    expected = forward.fake_quantize(x, scale, None, PRESET.input_activations)
    assert torch.equal(round_activations(x), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rows_of_zeros_and_of_extreme_values_stay_finite(dtype):
    rows = torch.tensor([[0, 0], [1e-6, 0], [-60_000, 1]], dtype=dtype)
    for rounded in (round_to_fp8(rows).dequantize(torch.float32), round_activations(rows).float()):
        torch.testing.assert_close(rounded, rows.float(), rtol=0.1, atol=1e-7)


@pytest.mark.parametrize("kernels", [True, False], ids=["AVX2", "any CPU"])
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"shard": "100KB", "dtype": torch.bfloat16, "tie_word_embeddings": True}),
        ("qwen2", {"dtype": torch.float16, "intermediate_size": 70}),
    ],
)
@torch.no_grad()
def test_transformers_loads_the_artifact_and_gives_the_engines_logits(
    tmp_path, monkeypatch, kernels, model_type, changes
):
    if not kernels:
        monkeypatch.setattr("gpu.engine.cpu_kernels.available", lambda: False)
    out = tmp_path / "out"
    quantize(save_model(tmp_path / "source", model_type, **changes), out, "fp8")
    model = load_reference(out, complete=True)
    # A value on the border between two FP8 values may round either way, and so change the rest of
    # its text. That is rare in short texts.
    errors = [
        (engine_logits(out, row.tolist(), prompt=2) - model(row[None]).logits[0, 1:]).abs().max()
        for row in torch.arange(20, 40).view(5, 4)
    ]
    assert torch.stack(errors).median() < 1e-4


@torch.no_grad()
def test_the_gate_includes_the_rounding_of_activations(tiny, artifact):
    tokens = held_out_tokens(tiny)
    expected = compare(reference(tiny)(tokens).logits, reference(artifact)(tokens).logits).mean_kl
    assert measure_fidelity(tiny, artifact, no_report).mean_kl == pytest.approx(expected, rel=0.1)
    with weights_only():
        assert measure_fidelity(tiny, artifact, no_report).mean_kl < 0.75 * expected


@pytest.mark.parametrize("family", ["mistral3", "qwen3_5", "mixtral", "llama4"])
@torch.no_grad()
def test_wrappers_hybrids_and_mixtures_load_in_transformers(tmp_path, family):
    source = save_family(tmp_path / "source", family, **ADJUSTMENTS.get(family, {}))
    out = tmp_path / "out"
    assert not quantize(source, out, "fp8").unquantized_layers
    tokens = torch.arange(20, 40)
    with weights_only():
        expected = load_reference(out, complete=True)(tokens[None]).logits[0, 7:]
        torch.testing.assert_close(engine_logits(out, tokens.tolist()), expected, atol=1e-4, rtol=0)


def test_experts_are_stored_under_the_names_that_vllm_reads(tmp_path):
    source = save_family(tmp_path / "source", "mixtral", original_format=False)
    quantize(source, tmp_path / "out", "fp8")
    prefix = "model.layers.3.block_sparse_moe."
    stored = stored_tensors(tmp_path / "out")
    block = {n.removeprefix(prefix): t for n, t in stored.items() if n.startswith(prefix)}
    assert block.pop("gate.weight").dtype == torch.float32
    for name in (f"experts.{expert}.w{layer}.weight" for expert in range(4) for layer in (1, 2, 3)):
        weight = block.pop(name)
        assert (weight.dtype, block.pop(f"{name}_scale").shape) == (FP8, (len(weight), 1))
    assert not block


def test_experts_that_are_stored_in_full_are_rounded_to_fp8_on_load(tmp_path):
    source = save_family(tmp_path / "source", "gpt_oss")
    assert quantize(source, tmp_path / "out", "fp8").unquantized_layers
    lazy = LazyModel(tmp_path / "out", CPU)
    assert lazy.read("model.layers.0.mlp.experts.1.down_proj.weight").values.dtype == FP8


def test_scales_that_a_dequantized_source_left_behind_are_ignored(artifact, tmp_path):
    stale = {"model.layers.0.mlp.up_proj.weight_scale": torch.full((128, 1), 9.0)}
    source = edit_tensors(save_model(tmp_path / "source"), lambda tensors: tensors | stale)
    edit_config(source, quantization_config=config_of(artifact)["quantization_config"])
    quantize(source, tmp_path / "out", "none")
    assert measure_fidelity(source, tmp_path / "out", no_report).mean_kl == 0
