"""Four ways to run a model. `load_decoder` picks the fastest one that supports it."""

from pathlib import Path
from typing import Any

import torch

from domain.deployment.kv_cache import CACHE_TOKENS
from gpu.engine.decoders.base import Decoder
from gpu.engine.decoders.fused import FusedDecoder
from gpu.engine.decoders.plain import PlainDecoder, rope_depends_on_length
from gpu.engine.decoders.sharing import SHARING_TYPES, SharingDecoder
from gpu.engine.decoders.uncached import UNCACHED_TYPES, UncachedDecoder
from gpu.engine.memory import weight_layout
from gpu.model.architecture import served_config
from gpu.model.lazy_model import LazyModel


def load_decoder(
    folder: Path, device: torch.device, cache_tokens: int = CACHE_TOKENS
) -> Decoder[Any]:
    """On a GPU, the weights leave room for `cache_tokens` of KV cache if they can."""
    config = served_config(folder)
    # With such a RoPE, requests in one batch would change each other's.
    sharing = config.model_type in SHARING_TYPES and not rope_depends_on_length(config)
    lazy = LazyModel(folder, device, attention=SharingDecoder.ATTENTION if sharing else None)
    layout = weight_layout(lazy, cache_tokens)
    if config.model_type in UNCACHED_TYPES:
        return UncachedDecoder(lazy, layout)
    if not sharing:
        return PlainDecoder(lazy, layout)
    if layout is None and FusedDecoder.supports(lazy):
        return FusedDecoder(lazy)
    return SharingDecoder(lazy, layout)
