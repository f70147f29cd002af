"""Checkpoints whose config and tensors disagree. The tensors decide."""

import shutil

import pytest
import torch

from blocks.hub import Hub
from domain.errors import UnusableModel
from services.submissions.sources import prepare_layout
from tests.gpu.families.comparison import MAX_KL, config_of, divergence
from tests.gpu.families.tiny import edit_tensors, save_family
from tests.support.artifacts import ADMIN, inspect, quantize
from tests.support.checkpoints import edit_config, save_classifier, save_model

LAYER = "model.layers.0.mlp.up_proj"
OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "a.Mine"}, "architectures": ["Mine"]}


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def without(name):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if key != name}


@pytest.mark.parametrize(
    "changes",
    [
        {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
        {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"a": 1}}},
        {"architectures": ["LlamaModel"]},
        {"architectures": ["MistralForCausalLM"]},
        {"architectures": None},
        OWN_CODE,
    ],
)
def test_a_stale_config_does_not_refuse_good_tensors_or_reach_the_artifact(
    folder, tiny, tmp_path, changes
):
    quantize(edit_config(folder, **changes), tmp_path / "out", "none")
    assert config_of(tmp_path / "out") == config_of(tiny)
    assert divergence(tmp_path / "out", tiny) < MAX_KL


@pytest.mark.parametrize(
    ("name", "tensors"),
    [
        ("FP8", {"weight": torch.float8_e4m3fn, "weight_scale_inv": torch.float32}),
        ("GPTQ", {"qweight": torch.int32, "scales": torch.half, "g_idx": torch.int32}),
        ("AWQ or GPTQ", {"qweight": torch.int32, "scales": torch.half}),
        ("bitsandbytes", {"weight": torch.uint8, "weight.absmax": torch.uint8}),
        ("bitsandbytes", {"weight": torch.bfloat16, "weight.absmax": torch.uint8}),  # for FSDP
        ("bitsandbytes", {"weight": torch.int8, "SCB": torch.float32}),
        ("MLX", {"weight": torch.uint32, "scales": torch.half, "biases": torch.half}),
        ("MXFP4", {"down_proj_blocks": torch.uint8, "down_proj_scales": torch.uint8}),
        ("EXL2", {"q_weight": torch.int32, "q_scale": torch.int32}),
        ("compressed-tensors", {"weight_packed": torch.int32, "weight_scale": torch.half}),
        ("an unknown format", {"weight": torch.int8}),
    ],
)
def test_quantized_tensors_are_refused_by_format_without_any_config(folder, name, tensors):
    added = {f"{LAYER}.{key}": torch.zeros(128, 64, dtype=dtype) for key, dtype in tensors.items()}
    edit_tensors(folder, lambda stored: without(f"{LAYER}.weight")(stored) | added)
    with pytest.raises(UnusableModel, match=rf"already quantized \({name}\).* full-precision"):
        inspect(folder)


def test_dtypes_are_read_from_the_hub_before_any_weights(folder, hub_server, tmp_path):
    fp8 = {f"{LAYER}.weight": torch.zeros(128, 64, dtype=torch.float8_e4m3fn)}
    hub_server.publish("team/fp8", edit_tensors(folder, lambda stored: stored | fp8))
    hub = Hub(cache=tmp_path / "cache", endpoint=hub_server.url)
    with pytest.raises(UnusableModel, match=r"already quantized \(FP8\)"):
        prepare_layout(hub, hub.resolve("team/fp8", None, ADMIN), None, ADMIN)
    assert not list(hub.cache.rglob("*.safetensors"))


def test_a_checkpoints_own_head_is_served_though_the_config_ties_it(folder, tiny, tmp_path):
    quantize(edit_config(folder, tie_word_embeddings=True), tmp_path / "out", "none")
    assert config_of(tmp_path / "out")["tie_word_embeddings"] is False
    assert divergence(tmp_path / "out", tiny) < MAX_KL


def test_a_saved_copy_of_a_tied_head_stays_tied(folder, tmp_path):
    edit_tensors(folder, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"]})
    quantize(edit_config(folder, tie_word_embeddings=True), tmp_path / "out", "none")
    assert config_of(tmp_path / "out")["tie_word_embeddings"] is True


def test_the_prefix_that_torch_compile_leaves_is_removed(folder, tiny, tmp_path):
    edit_tensors(folder, lambda stored: {f"_orig_mod.{n}": t for n, t in stored.items()})
    quantize(folder, tmp_path / "out", "none")
    assert divergence(tmp_path / "out", tiny) < MAX_KL


@pytest.mark.parametrize(
    ("edit", "changes", "message"),
    [
        (without("lm_head.weight"), {}, "no output head.* set tie_word_embeddings to true"),
        (dict, {"num_hidden_layers": 1}, r"tensor model\.layers\.1\..* only 1 layers"),
        (lambda t: t | {f"{LAYER}.bias": torch.ones(128)}, {}, r"up_proj\.bias.* no place for it"),
        (
            lambda t: t | {"model.layers.0.extra.weight": torch.ones(1)},
            OWN_CODE,
            r"needs its own code \(Mine\).*extra\.weight",
        ),
        (
            lambda t: {n.replace("up_proj", "up_proj.base_layer"): v for n, v in t.items()},
            {},
            "LoRA adapter still attached.*merge_and_unload",
        ),
        (dict, {"model_type": None}, "has no model_type"),
        (dict, {"model_type": "t5"}, "an encoder-decoder model, not a causal"),
        (dict, {"hidden_act": "swirl"}, "'swirl' is missing or unknown"),
        (dict, {"quantization_config": {"quant_method": "bitnet"}}, "a BitNet model"),
        (
            dict,
            {"model_type": "qwen2", "layer_types": ["full_attention"] * 3},
            r"`num_hidden_layers` \(2\) must be equal to .*\(3\)\. Correct that in config\.json",
        ),
    ],
)
def test_a_refusal_names_the_true_cause(folder, edit, changes, message):
    with pytest.raises(UnusableModel, match=message):
        inspect(edit_config(edit_tensors(folder, edit), **changes))


def test_layers_for_multi_token_prediction_are_left_out(tmp_path):
    save_model(tmp_path, num_hidden_layers=3)
    whole = inspect(tmp_path)[1].num_parameters
    edit_config(tmp_path, num_hidden_layers=2, num_nextn_predict_layers=1)
    assert inspect(tmp_path)[1].num_parameters < whole


def test_a_missing_expert_is_named(tmp_path):
    missing = "model.layers.1.mlp.experts.3.up_proj.weight"
    edit_tensors(save_family(tmp_path, "qwen3_moe"), without(missing))
    with pytest.raises(UnusableModel, match=f"no tensor {missing}"):
        inspect(tmp_path)


def test_a_classifier_is_known_by_its_head(tmp_path):
    edit_config(save_classifier(tmp_path), architectures=["LlamaForCausalLM"])
    assert inspect(tmp_path, "ranker")[1].is_classifier
    with pytest.raises(UnusableModel, match="a classifier, not a causal language model"):
        inspect(edit_config(tmp_path, tie_word_embeddings=True))
