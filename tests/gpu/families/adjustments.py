"""What some families need besides the common sizes, as arguments of `save_family`."""

GEMMA4 = {"global_head_dim": 32, "num_kv_shared_layers": 2, "final_logit_softcapping": 30.0}

ADJUSTMENTS = {
    "falcon_h1": {"text": {"mamba_d_ssm": 128}},
    "mamba2": {"text": {"num_heads": 8}},
    "gemma4": {"text": GEMMA4},
    "gemma4_text": {"text": GEMMA4},
}
