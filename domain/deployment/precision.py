"""Decides from a checkpoint's tensors whether it is already quantized. Its config may be stale."""

import re
from collections.abc import Mapping
from typing import Any

from domain.errors import UnusableModel

_FULL_PRECISION = ("F16", "BF16", "F32", "F64")
# Masks, position ids and routing tables also hold integers, so only these names count.
_WEIGHT = re.compile(r"(weight|weight_packed|_proj|_blocks|trellis|W_q|codes)$")
# Each format, and the end of a tensor name that only it writes.
_FORMATS = {
    "bitsandbytes": (".absmax", ".SCB"),
    "GPTQ": (".g_idx",),
    "AWQ or GPTQ": (".qweight",),
    "EXL2": (".q_weight",),
    "EXL3": (".trellis",),
    "compressed-tensors": (".weight_packed",),
    "MXFP4": ("_blocks",),
    "NVFP4": (".weight_scale_2",),
    "HQQ": (".W_q",),
    "MLX": (".scales",),
}
_REMEDY = "Submit the full-precision model that it was made from."


def check_not_quantized(repo: str, config: Mapping[str, Any], dtypes: Mapping[str, str]) -> None:
    """`dtypes` maps each tensor's name to its safetensors dtype."""
    for name, dtype in dtypes.items():
        # bitsandbytes can disguise its packed weights as floats.
        if name.endswith(".absmax") or (dtype not in _FULL_PRECISION and _WEIGHT.search(name)):
            raise UnusableModel(
                f"{repo} is already quantized ({_format(dtypes, dtype)}): "
                f"it has the {dtype} tensor {name}.",
                _REMEDY,
            )
    scheme = config.get("quantization_config")
    if isinstance(scheme, dict) and scheme.get("quant_method") == "bitnet":
        raise UnusableModel(
            f"{repo} is a BitNet model, which works only with its weights rounded to three values.",
            "Submit a model that runs in 16 bits.",
        )


def _format(dtypes: Mapping[str, str], dtype: str) -> str:
    for name, endings in _FORMATS.items():
        if any(tensor.endswith(endings) for tensor in dtypes):
            return name
    return "FP8" if dtype.startswith("F8") else "an unknown format"
