"""Three ways to run a model. `load_decoder` picks the fastest one that supports it."""

from pathlib import Path
from typing import Any

import torch

from gpu.engine.decoders.base import Decoder
from gpu.engine.decoders.fused import FusedDecoder
from gpu.engine.decoders.plain import PlainDecoder
from gpu.engine.decoders.sharing import SHARING_TYPES, SharingDecoder
from gpu.model.architecture import load_config
from gpu.model.lazy_model import LazyModel


def load_decoder(folder: Path, device: torch.device) -> Decoder[Any]:
    config = load_config(folder)
    # These RoPE types depend on the batch's longest position, so requests would affect each other.
    rope = str(getattr(config, "rope_parameters", ""))
    if config.model_type not in SHARING_TYPES or "dynamic" in rope or "longrope" in rope:
        return PlainDecoder(LazyModel(folder, device))
    lazy = LazyModel(folder, device, attention=SharingDecoder.ATTENTION)
    return FusedDecoder(lazy) if FusedDecoder.supports(lazy) else SharingDecoder(lazy)
