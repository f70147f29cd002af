import json
import shutil

import pytest
import torch
from peft import MontecloraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from domain.deployment.source import Access
from domain.errors import UnusableModel
from tests.support.adapters import merge, save_adapter
from tests.support.checkpoints import VOCABULARY, save_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENS = torch.arange(5, 45)[None]
TIED = {"tie_word_embeddings": True}
VARIANTS = {
    "plain, in shards": ({"shard": "100KB"}, {}),
    "patterns": (
        {},
        {
            "rank_pattern": {"q_proj": 2, r"^model\.layers\.1\..*": 8},
            "alpha_pattern": {"v_proj": 32},
        },
    ),
    "rslora": ({}, {"use_rslora": True, "layers_to_transform": [1], "target_modules": ["up_proj"]}),
    "mica": ({}, {"init_lora_weights": "mica"}),
    "velora": ({}, {"velora_config": {"num_groups": 4}}),
    "monteclora": ({}, {"monteclora_config": MontecloraConfig()}),
    "dora": ({}, {"use_dora": True}),
    "biases": ({"model_type": "qwen2"}, {"bias": "all"}),
    "conv1d": ({"model_type": "gpt2"}, {"target_modules": ["c_attn", "c_proj"]}),
    "saved norms and head": (TIED, {"modules_to_save": ["input_layernorm", "lm_head"]}),
    "saved embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "kept tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "on the embedding": (TIED, {"target_modules": ["embed_tokens", "k_proj"]}),
    "new tokens under lora": (TIED, {"tokens": VOCABULARY + 8, "target_modules": ["embed_tokens"]}),
    "new tokens": (
        TIED,
        {"tokens": VOCABULARY + 8, "modules_to_save": ["embed_tokens", "lm_head"]},
    ),
}


@pytest.fixture(scope="module")
def lora(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    save_adapter(folder, tiny)
    return folder


@torch.no_grad()
def logits(model):
    if not isinstance(model, torch.nn.Module):
        model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return model(TOKENS).logits[..., :VOCABULARY]


def edit(adapter, **changes):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(("model", "options"), VARIANTS.values(), ids=VARIANTS)
def test_the_merged_model_computes_what_peft_computes(tmp_path, model, options):
    base = save_model(tmp_path / "base", **model)
    expected = logits(save_adapter(tmp_path / "adapter", base, **options))
    merge(tmp_path / "adapter", tmp_path / "out")
    assert logits(tmp_path / "out").allclose(expected, atol=1e-4)
    assert not logits(base).allclose(expected, atol=0.01)


@pytest.mark.slow
def test_an_adapter_of_the_real_model_matches_pefts_own_merge(tmp_path, smollm):
    expected = save_adapter(tmp_path / "adapter", smollm, noise=0.01).merge_and_unload()
    assert merge(tmp_path / "adapter", tmp_path / "out").facts.num_parameters == 134_515_008
    assert logits(tmp_path / "out").allclose(logits(expected), atol=1e-3)


@pytest.mark.parametrize(("quantization", "limit"), [("s0", 0.001), ("q4", 0.1)])
def test_the_gate_measures_against_the_merged_model(tmp_path, tiny, quantization, limit):
    expected = logits(save_adapter(tmp_path / "adapter", tiny))
    assert merge(tmp_path / "adapter", tmp_path / "out", quantization).fidelity.mean_kl < limit
    served = logits(tmp_path / "out")
    assert served.dist(expected) < served.dist(logits(tiny))


def test_an_adapters_own_tokenizer_is_the_one_that_is_served(tmp_path, tiny):
    save_adapter(tmp_path / "adapter", tiny, tokens=VOCABULARY + 1)
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    tokenizer.add_tokens(["<hero>"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    merge(tmp_path / "adapter", tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode("<hero>")[-1] == VOCABULARY


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "uses peft_type IA3"),
        ({"task_type": "SEQ_CLS"}, "an adapter for SEQ_CLS"),
        ({"init_lora_weights": "pissa"}, "uses init_lora_weights pissa"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "uses layer_replication"),
        ({"lora_bias": True}, "uses lora_bias"),
        ({"alora_invocation_tokens": [5, 6]}, "uses alora_invocation_tokens"),
        ({"use_mora": True}, "uses use_mora"),
        ({"use_dora": True}, "have the shapes"),
        ({"r": 8}, "have the shapes"),
        ({"r": "many"}, "adapter_config.json of .*: r:"),
        ({"rank_pattern": {"(": 2}}, "pattern '\\(' in adapter_config.json"),
        ({"base_model_name_or_path": "/gone/with/the/trainer"}, "not a folder.*base_repo"),
        ({"base_model_name_or_path": None}, "is None.*base_repo"),
    ],
)
def test_an_unsupported_setting_is_rejected_by_name(tmp_path, lora, changes, message):
    shutil.copytree(lora, tmp_path / "adapter")
    edit(tmp_path / "adapter", **changes)
    with pytest.raises(UnusableModel, match=message):
        merge(tmp_path / "adapter", tmp_path / "out")


def test_base_repo_overrides_the_base_must_match_and_uses_the_submitters_permissions(
    tmp_path, tiny
):
    adapter, out = tmp_path / "adapter", tmp_path / "out"
    expected = logits(save_adapter(adapter, tiny))
    with pytest.raises(UnusableModel, match="Only an admin may submit a folder"):
        merge(adapter, out, access=Access())
    shallow = save_model(tmp_path / "shallow", num_hidden_layers=1)
    with pytest.raises(UnusableModel, match=r"layers\.1\..*which its base model lacks"):
        merge(adapter, out, base_repo=str(shallow))
    edit(adapter, base_model_name_or_path="gpt2")
    merge(adapter, out, base_repo=str(tiny))
    assert logits(out).allclose(expected, atol=1e-4)


def test_what_training_tools_leave_in_the_config_does_not_change_the_merge(tmp_path, tiny):
    expected = logits(save_adapter(tmp_path / "adapter", tiny))
    edit(
        tmp_path / "adapter",
        unsloth_training_method="lora",
        use_gradient_checkpointing="unsloth",
        use_qlora=True,
        loraplus_lr_ratio=16,
        training_config={"epochs": 3},
        loftq_config={"loftq_bits": 4},  # It counts only with init_lora_weights "loftq".
    )
    merge(tmp_path / "adapter", tmp_path / "out")
    assert logits(tmp_path / "out").allclose(expected, atol=1e-4)
