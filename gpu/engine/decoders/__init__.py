"""Four ways to run a model. `load_decoder` picks the fastest one that supports it."""

from pathlib import Path
from typing import Any

import torch

from gpu.engine.decoders.base import Decoder
from gpu.engine.decoders.fused import FusedDecoder
from gpu.engine.decoders.plain import PlainDecoder, rope_depends_on_length
from gpu.engine.decoders.sharing import SHARING_TYPES, SharingDecoder
from gpu.engine.decoders.uncached import UNCACHED_TYPES, UncachedDecoder
from gpu.model.architecture import served_config
from gpu.model.lazy_model import LazyModel


def load_decoder(folder: Path, device: torch.device) -> Decoder[Any]:
    config = served_config(folder)
    if config.model_type in UNCACHED_TYPES:
        return UncachedDecoder(LazyModel(folder, device))
    # Requests in one batch would change each other's RoPE.
    if config.model_type not in SHARING_TYPES or rope_depends_on_length(config):
        return PlainDecoder(LazyModel(folder, device))
    lazy = LazyModel(folder, device, attention=SharingDecoder.ATTENTION)
    return FusedDecoder(lazy) if FusedDecoder.supports(lazy) else SharingDecoder(lazy)
