"""What some families need besides the common sizes, as arguments of `save_family`."""

GEMMA4 = {"global_head_dim": 32, "num_kv_shared_layers": 2, "final_logit_softcapping": 30.0}
GEMMA4_MIXTURE = GEMMA4 | {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}


def mrope(*sections, **more):
    """RoPE over time, height and width. The sections must add up to half of the rotated size."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": rope | more}


# Changes to the text model's config, for the types that each key lists.
_TEXT = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "chameleon": {"vocabulary_map": {"<image>": 511}},
    "cosmos3_edge glm46v glm4v glm_ocr glmga paddleocr_vl": mrope(2, 3, 3),
    "qwen2_5_omni_thinker qwen2_5_vl qwen2_vl": mrope(2, 3, 3),
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 128, "moe_top_k": 2},
    },
    "deepseek_v2 dots1": EXPERTS,
    "dory": {"n_input_layers": 1, "n_recurrent_layers": None, "n_output_layers": 1},
    "ernie4_5_vl_moe": mrope(3, 3, 2),
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma4 gemma4_text": GEMMA4,
    "glm4v_moe": mrope(2, 1, 1, partial_rotary_factor=0.5),
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_dense hunyuan_v1_moe ministral": {"head_dim": 16},
    "hunyuan_vl": {"head_dim": 16} | mrope(2, 2, 2, 2),
    "hy_v4_vl": mrope(2, 1, 1),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "qwen4_exp qwen4_exp_text": {
        "indexer_n_heads": 16,  # With few heads, blocks would tie for a score of zero.
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "reformer": {"axial_pos_embds": False},
    "step3p7": {"sliding_window": 16},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}
ADJUSTMENTS = {name: {"text": text} for names, text in _TEXT.items() for name in names.split()}
