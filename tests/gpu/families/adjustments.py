"""What some families need besides the common sizes, as arguments of `save_family`."""

GEMMA4 = {"global_head_dim": 32, "num_kv_shared_layers": 2, "final_logit_softcapping": 30.0}

GEMMA4_MIXTURE = GEMMA4 | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
GEMMA4_MIXTURE["moe_intermediate_size"] = 32

ADJUSTMENTS = {
    "falcon_h1": {"text": {"mamba_d_ssm": 128}},
    "mamba2": {"text": {"num_heads": 8}},
    "gemma4": {"text": GEMMA4},
    "gemma4_text": {"text": GEMMA4},
}
