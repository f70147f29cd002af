"""Three ways to run a model, of which `load_decoder` takes the fastest that fits."""

from pathlib import Path
from typing import Any

import torch

from gpu.engine.decoders.base import Decoder
from gpu.engine.decoders.fused import FusedDecoder
from gpu.engine.decoders.plain import PlainDecoder
from gpu.engine.decoders.sharing import SHARING_TYPES, SharingDecoder
from gpu.model.architecture import load_config
from gpu.model.lazy_model import HollowModel


def load_decoder(folder: Path, device: torch.device) -> Decoder[Any]:
    config = load_config(folder)
    # These ropes follow the longest position in a pass, so one request would change another.
    rope = str(getattr(config, "rope_parameters", ""))
    if config.model_type not in SHARING_TYPES or "dynamic" in rope or "longrope" in rope:
        return PlainDecoder(HollowModel(folder, device))
    hollow = HollowModel(folder, device, attention=SharingDecoder.ATTENTION)
    return FusedDecoder(hollow) if FusedDecoder.fits(hollow) else SharingDecoder(hollow)
