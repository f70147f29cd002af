"""A tiny random checkpoint of any family, made by shrinking transformers' default config."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForMultimodalLM
from transformers.models.auto import modeling_auto

from tests.support.checkpoints import VOCABULARY, tokenizer

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
MULTIMODAL = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
LAYERS = 4
MAX_PARAMETERS = 3e7
DEPTH = r"(num_|n_|decoder_|encoder_)(hidden_|decoder_|encoder_)?(layers?|blocks)|depth"
# The first pattern that matches a whole key gives its value.
SIZES = {
    DEPTH: LAYERS,
    r"(unpadded_|output_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(out_|text_)?hidden_size|d_model|n_embd|emb(ed|edding)?_(dim|size)|word_embed_proj_dim": 64,
    r"attention_hidden_size|lru_width|dim|output_dim|projection_dim|projector_hidden_size": 64,
    r"(moe|shared|expert)\w*_(intermediate|hidden)_size\w*|moe_latent_size": 32,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|n_inner|d_ff|dff|d_inner": 128,
    r"(num|n)_(\w+_)?(key_value|kv)_heads|linear_num_key_heads": 2,
    r"mamba_(n|num)_heads|num_mamba_heads": 8,
    r"(\w+_)?(num|n)_(\w+_)?heads?|\w+_attention_heads": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"\w*head_(dim|size)|\w*d_head|kv_channels|\w*(d_state|state_size)|\w*chunk_size": 16,
    r"\w+_lora_rank|hidden_size_per_layer_input": 32,
    r"num_experts_per_tok(en)?|top_k_experts|moe_(top_?k|k)|top_k": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"(mamba_)?n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window(_size)?|(attention_)?window_size": 16,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"bos_token_id": 0,
    r"eos_token_id": 1,
    r"pad_token_id": 2,
    r"\w+_token_(id|index)": VOCABULARY - 1,
}


def shrink(config):
    """The values to change in a config, at every level."""
    fields = config.to_dict()
    depth = next((value for key, value in fields.items() if re.fullmatch(DEPTH, key)), None)
    changes = {}
    for key, value in fields.items():
        size = next((size for keys, size in SIZES.items() if re.fullmatch(keys, key)), None)
        if isinstance(value, dict) and hasattr(getattr(config, key, None), "model_type"):
            part = getattr(config, key)
            changes[key] = shrink(part) | (
                {"model_type": part.model_type} if part.model_type else {}
            )
        elif isinstance(value, list) and len(value) == depth:  # Keep each kind of layer.
            kinds = list(dict.fromkeys(value if size is None else [size]))
            changes[key] = [kinds[layer % len(kinds)] for layer in range(LAYERS)]
        elif size is not None and (type(value) is int or key == "num_key_value_heads"):
            changes[key] = size if value != 0 or key.endswith("_id") else 0
        elif key == "eos_token_id":
            changes[key] = size
    if "kv_lora_rank" in changes:  # Latent attention derives these.
        changes["num_key_value_heads"] = 4
        changes.pop("head_dim", None)
        changes.pop("qk_head_dim", None)
    if "is_decoder" in fields:
        changes["is_decoder"] = True
    if "initializer_range" in fields:
        changes["initializer_range"] = 0.06  # With the usual 0.02, attention would hardly matter.
    return changes


def auto_class(model_type):
    return AutoModelForMultimodalLM if model_type in MULTIMODAL else AutoModelForCausalLM


def save_family(folder, model_type, text=(), *, original_format=True, **outer):
    """`text` changes the text model's config, and `outer` the top level."""
    config_class = CONFIG_MAPPING[model_type]
    fields = shrink(config_class()) | outer
    fields.get("text_config", fields).update(text)
    config = config_class(**fields)
    with torch.device("meta"):
        size = auto_class(model_type).from_config(config).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"It still has {size:,} parameters.")
    torch.manual_seed(0)
    model = auto_class(model_type).from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.any():  # Ones and zeros would hide mistakes.
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_original_format=original_format)
    tokenizer().save_pretrained(folder)
    return folder


def load_reference(folder, complete=False):
    """The model as transformers loads it. `complete` demands a value for every text weight."""
    fields = json.loads((folder / "config.json").read_text())
    is_text_only = fields.get("architectures") == [CAUSAL.get(fields["model_type"])]
    loader = AutoModelForCausalLM if is_text_only else auto_class(fields["model_type"])
    model, loading = loader.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if complete:
        text = {*model.get_decoder().modules(), model.get_output_embeddings()}
        owners = {
            name: model.get_submodule(name.rpartition(".")[0]) for name in loading["missing_keys"]
        }
        assert not [name for name, module in owners.items() if module in text]
        assert not loading["unexpected_keys"]
    return model


def edit_tensors(folder, edit):
    """Replace the checkpoint's tensors with what `edit` makes of them."""
    file = folder / "model.safetensors"
    tensors = edit({name: tensor.clone() for name, tensor in load_file(file).items()})
    save_file({name: t.clone() for name, t in tensors.items()}, file, {"format": "pt"})
    return folder


def stored_tensors(folder):
    return {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}
