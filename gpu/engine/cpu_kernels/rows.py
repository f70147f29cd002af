"""Row-wise operations between a transformer's matrix products: RMSNorm, SiLU, exp and max."""

import numpy as np
from numba import prange

from gpu.engine.cpu_kernels import Floats, kernel

_F32 = np.float32


@kernel()
def exp(x: np.float32) -> np.float32:
    """e^x to a few parts in ten million, in steps that vectorize. It saturates at ±50."""
    x = min(max(x, _F32(-50)), _F32(50))  # Far smaller results would make slow denormals.
    whole = np.rint(x * _F32(1.442695))
    r = x - whole * _F32(0.6931472)
    series = _F32(1 / 24) + r * (_F32(1 / 120) + r * _F32(1 / 720))
    series = _F32(1) + r * (_F32(1) + r * (_F32(1 / 2) + r * (_F32(1 / 6) + r * series)))
    return _F32(series * np.int32((np.int32(whole) + 127) << 23).view(np.float32))


@kernel()
def row_max(row: Floats) -> np.float32:
    bits = row.view(np.int32)
    highest = np.int32(-(2**31))
    for k in range(len(bits)):
        highest = max(highest, _ordered(bits[k]))
    return _F32(np.int32(_ordered(highest)).view(np.float32))


@kernel()
def _ordered(bits: np.int32) -> np.int32:
    """Map float bits to integers that sort like the floats, or back. Integer max vectorizes."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@kernel()
def rms_norm(x: Floats, weight: Floats, epsilon: float) -> Floats:
    out = np.empty(x.shape, np.float32)
    for row in range(len(x)):
        squares = _F32(0)
        for k in range(len(weight)):
            squares += x[row, k] * x[row, k]
        factor = _F32(1 / np.sqrt(squares / len(weight) + epsilon))
        for k in range(len(weight)):
            out[row, k] = x[row, k] * factor * weight[k]
    return out


@kernel(parallel=True)
def silu_and_mul(x: Floats) -> Floats:
    """silu(gate) * up, where each row holds gate and then up."""
    width = x.shape[1] // 2
    out = np.empty((len(x), width), np.float32)
    for row in prange(len(x)):
        _silu_and_mul_row(x[row, :width], x[row, width:], out[row])
    return out


@kernel()
def _silu_and_mul_row(gate: Floats, up: Floats, out: Floats) -> None:
    for k in range(len(out)):
        out[k] = gate[k] * up[k] / (_F32(1) + exp(-gate[k]))
