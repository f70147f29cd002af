"""LoRA adapters of wrappers and mixtures."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from domain.errors import UnusableModel
from tests.gpu.families.adjustments import GEMMA4_MIXTURE
from tests.gpu.families.tiny import load_reference, save_family
from tests.support.adapters import merge

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENS = torch.arange(5, 45)[None]
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}


def train(folder, base, **options):
    torch.manual_seed(0)
    model = get_peft_model(load_reference(base), LoraConfig(r=4, lora_alpha=6, **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits


def edit_adapter(folder, edit):
    file = folder / "adapter_model.safetensors"
    save_file({name: tensor.clone() for name, tensor in edit(load_file(file)).items()}, file)


@pytest.mark.parametrize(
    ("family", "model", "options"),
    [
        ("mistral3", {}, {"target_modules": "all-linear"}),  # the vision tower's too
        ("gemma3", {}, ATTENTION | {"modules_to_save": ["lm_head"]}),
        ("qwen3_5", {}, {"target_modules": ["in_proj_qkv", "q_proj"]}),
        ("qwen3_vl", {}, ATTENTION),
        ("mixtral", {}, {"target_modules": "all-linear"}),
        ("mixtral", {"original_format": False}, ATTENTION | EXPERTS),
        ("qwen3_moe", {}, {"target_modules": ["gate_proj", "up_proj", "down_proj", "gate"]}),
        ("gemma4_text", {"text": GEMMA4_MIXTURE}, ATTENTION | EXPERTS),
        ("gpt_oss", {}, ATTENTION | EXPERTS),
    ],
)
def test_the_merged_model_computes_what_peft_computes(tmp_path, family, model, options):
    base = save_family(tmp_path / "base", family, **model)
    expected = logits(train(tmp_path / "adapter", base, **options))
    merge(tmp_path / "adapter", tmp_path / "out")
    assert logits(load_reference(tmp_path / "out")).allclose(expected, atol=1e-4)
    assert not logits(load_reference(base)).allclose(expected, atol=0.01)


@pytest.mark.parametrize(("quantization", "error"), [("s0", 0.3), ("fp8", 0.5)])
def test_fused_experts_are_merged_one_at_a_time_as_they_are_quantized(
    tmp_path, quantization, error
):
    base = save_family(tmp_path / "base", "llama4_text")
    expected = logits(train(tmp_path / "adapter", base, **ATTENTION | EXPERTS))
    merge(tmp_path / "adapter", tmp_path / "out", quantization)
    served = logits(load_reference(tmp_path / "out"))
    assert served.dist(expected) < error * served.dist(logits(load_reference(base)))


def test_an_adapter_with_a_wrappers_old_names_is_merged(tmp_path):
    base = save_family(tmp_path / "base", "gemma3")
    expected = logits(train(tmp_path / "adapter", base, **ATTENTION))

    def old(name):
        name = name.replace("model.model.language_model.", "model.language_model.model.")
        return name.replace("model.model.vision_tower.", "model.vision_tower.vision_model.")

    edit_adapter(tmp_path / "adapter", lambda tensors: {old(n): t for n, t in tensors.items()})
    merge(tmp_path / "adapter", tmp_path / "out")
    assert logits(load_reference(tmp_path / "out")).allclose(expected, atol=1e-4)


@pytest.mark.parametrize("per_expert", [True, False], ids=["per expert", "fused"])
def test_an_adapter_of_single_experts_needs_a_base_that_stores_them_singly(tmp_path, per_expert):
    """transformers 4 had a module for each expert."""
    base = save_family(tmp_path / "base", "mixtral", original_format=per_expert)
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    layer = "base_model.model.model.layers.1.block_sparse_moe.experts.2.w3.lora_"
    factors = {f"{layer}A.weight": torch.ones(4, 64), f"{layer}B.weight": torch.ones(128, 4)}
    save_file(factors, adapter / "adapter_model.safetensors")
    fields = {"r": 4, "lora_alpha": 2, "base_model_name_or_path": str(base)}
    (adapter / "adapter_config.json").write_text(json.dumps(fields))
    if not per_expert:
        with pytest.raises(UnusableModel, match=r"experts\.2\.w3, which its base stores joined"):
            merge(adapter, tmp_path / "out")
        return
    merge(adapter, tmp_path / "out")
    before, after = (
        load_reference(each).model.layers[1].mlp.experts.gate_up_proj
        for each in (base, tmp_path / "out")
    )
    expected = torch.zeros(4, 256, 64)
    expected[2, 128:] = 2
    torch.testing.assert_close(after - before, expected)


def test_an_adapter_of_only_the_vision_tower_is_refused(tmp_path):
    base = save_family(tmp_path / "base", "mistral3")
    train(tmp_path / "adapter", base, target_modules=r".*vision_tower.*q_proj")
    with pytest.raises(UnusableModel, match="changes only vision or audio layers"):
        merge(tmp_path / "adapter", tmp_path / "out")
