"""Matrix products with int8 weights, which stay int8 in memory.

Activations are rounded to 16 bits, with a scale for each row. At 8 bits a few outliers would
make the other values round to zero; at 16 bits the error is far below that of the weights.
"""

from typing import NamedTuple

import numpy as np
from numba import prange
from numpy.typing import NDArray

from gpu.engine.cpu_kernels import Floats, kernel
from gpu.engine.cpu_kernels.tiles import COLUMNS, ROWS, integer_tile

_BLOCK = 64  # input rows that stay in the CPU cache during one pass over the weights


class Panels(NamedTuple):
    """A weight matrix in the order in which `integer_tile` reads it."""

    values: NDArray[np.int8]  # [outputs / 16, inputs / 2, 16, 2]
    scale: Floats
    bias: Floats

    @staticmethod
    def fit(outputs: int, inputs: int) -> bool:
        return outputs % COLUMNS == 0 and inputs % 2 == 0

    @classmethod
    def of(cls, values: NDArray[np.int8], scale: Floats, bias: Floats) -> "Panels":
        pairs = values.view(np.int16).reshape(len(values) // COLUMNS, COLUMNS, -1)
        panels = np.ascontiguousarray(pairs.transpose(0, 2, 1)).view(np.int8)
        return cls(panels.reshape(len(panels), -1, COLUMNS, 2), scale, bias)


@kernel()
def _quantize_row(row: Floats, out: NDArray[np.int16]) -> float:
    """Round a row to int16 and return its scale, chosen so that no int32 sum can overflow."""
    bits = row.view(np.int32)
    peak = np.int32(0)
    total = np.float32(0)
    for k in range(len(row)):
        peak = max(peak, np.int32(bits[k] & 0x7FFFFFFF))  # Magnitudes sort like their bits.
        total += abs(row[k])
    largest = float(np.int32(peak).view(np.float32))
    scale = max(largest / 32767, float(total) / (2**24 - 2 * len(row)), 1e-30)
    inverse = np.float32(1 / scale)
    for k in range(len(row)):
        out[k] = np.int32(np.rint(row[k] * inverse))
    return scale if np.isfinite(total) else np.nan


@kernel(parallel=True)
def matmul(x: Floats, values: NDArray[np.int8], scale: Floats, bias: Floats) -> Floats:
    """x [rows, inputs] times the transposed weights of a `Panels`."""
    rows, inputs = x.shape
    padded = -(-rows // ROWS) * ROWS
    panels = len(values)
    panel_bytes = inputs * COLUMNS
    rounded = np.empty((padded, inputs), np.int16)
    row_scale = np.empty(padded, np.float32)
    for row in prange(padded):
        row_scale[row] = _quantize_row(x[min(np.int64(row), rows - 1)], rounded[row])

    out = np.empty((padded, panels * COLUMNS), np.float32)
    for first in range(0, padded, _BLOCK):
        last = min(first + _BLOCK, padded)
        # A panel's first two tiles each prefetch half of the next panel.
        prefetchers = min(2, (last - first) // ROWS)
        for index in prange(panels):
            panel = np.int64(index)
            weights = np.int64(values.ctypes.data) + panel * panel_bytes
            for row in range(first, last, ROWS):
                integer_tile(
                    np.int64(rounded.ctypes.data) + row * inputs * 2,
                    inputs * 2,
                    np.int64(row_scale.ctypes.data) + row * 4,
                    weights,
                    np.int64(scale.ctypes.data) + panel * COLUMNS * 4,
                    np.int64(bias.ctypes.data) + panel * COLUMNS * 4,
                    inputs // 2,
                    np.int64(out.ctypes.data) + (row * panels + panel) * COLUMNS * 4,
                    panels * COLUMNS * 4,
                    weights + panel_bytes + row // ROWS % 2 * (panel_bytes // 2),
                    2 * COLUMNS // prefetchers,
                )
    return out[:rows]
