"""How much a model's KV cache grows with each token."""

from typing import Any

from transformers import PreTrainedConfig
from transformers.cache_utils import get_layer_types_and_kwargs

# These keep a state of fixed size, or read another layer's keys and values.
_WITHOUT_KEYS = ("linear_attention", "conv", "dummy", "recurrent")


def cache_bytes_per_token(config: PreTrainedConfig) -> int:
    """At 16 bits. A sliding window counts in full, since most requests are shorter than one."""
    text = config.get_text_config()
    if not hasattr(text, "num_hidden_layers"):
        return 0
    kinds, _ = get_layer_types_and_kwargs(text)
    layers = zip(kinds, text.per_layer_config, strict=False)
    return 2 * sum(_values_per_token(layer) for kind, layer in layers if kind not in _WITHOUT_KEYS)


def _values_per_token(layer: Any) -> int:
    heads = getattr(layer, "num_attention_heads", None)
    if not heads:
        return 0
    if latent := getattr(layer, "kv_lora_rank", None):  # Latent attention caches no heads.
        return int(latent + layer.qk_rope_head_dim)
    size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    key_heads = getattr(layer, "num_key_value_heads", None) or heads
    return int(key_heads * (size + (getattr(layer, "v_head_dim", None) or size)))
