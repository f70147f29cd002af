"""Matrix products with int8 weights, which stay int8 in memory.

Activations are rounded to 16 bits, with a scale for each row. At 8 bits a few outliers would
drown all other values; at 16 the rounding is far below that of the weights themselves.
"""

from typing import NamedTuple

import numpy as np
from numba import prange
from numpy.typing import NDArray

from gpu.engine.cpu_kernels import Floats, kernel
from gpu.engine.cpu_kernels.tiles import COLUMNS, ROWS, integer_tile

_BLOCK = 64  # rows that stay in the cache while the weights pass by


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
def _round_row(row: Floats, out: NDArray[np.int16]) -> float:
    """Gives the scale. It also bounds the row's sum, so that no int32 total can overflow."""
    bits, peak, total = row.view(np.int32), np.int32(0), np.float32(0)
    for k in range(len(row)):
        peak = max(peak, np.int32(bits[k] & 0x7FFFFFFF))  # Magnitudes order as their bits do.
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
    padded, panels, panel_bytes = -(-rows // ROWS) * ROWS, len(values), inputs * COLUMNS
    rounded = np.empty((padded, inputs), np.int16)
    row_scale = np.empty(padded, np.float32)
    for row in prange(padded):
        row_scale[row] = _round_row(x[min(np.int64(row), rows - 1)], rounded[row])

    out = np.empty((padded, panels * COLUMNS), np.float32)
    for first in range(0, padded, _BLOCK):
        last = min(first + _BLOCK, padded)
        # While one panel is at work, each of its first two tiles fetches half of the next.
        sharers = min(2, (last - first) // ROWS)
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
                    2 * COLUMNS // sharers,
                )
    return out[:rows]
