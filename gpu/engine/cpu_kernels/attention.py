"""Rotary embedding, cache write and attention, for all requests of a batch in one call.

A request's cache is fp16 [layers, keys and values, heads, slots / 16, 16 * head size]. Within a
panel of 16 slots keys lie transposed, so that both products run along rows of 16 numbers.
"""

import numpy as np
from numba import prange
from numba.np.numpy_support import carray
from numpy.typing import NDArray

from gpu.engine.cpu_kernels import Floats, Integers, kernel
from gpu.engine.cpu_kernels.rows import exp, peak
from gpu.engine.cpu_kernels.tiles import COLUMNS, ROWS, float_tile, half_bits, pointer

# A span is up to SPAN consecutive tokens of one request, as a row of these numbers:
ROW, COUNT, SLOT, CACHE, CAPACITY, OWNERS, POSITIONS = range(7)
SPAN = 4

_F, _H = np.float32, np.uint16
_VALUE_BLOCK = 64  # slots whose values stay in the cache while all rows pass over them


@kernel(parallel=True)
def attend(
    qkv: Floats,
    rotation: Floats,
    stored: Integers,
    spans: Integers,
    layer: int,
    heads: int,
    window: int,
    threads: int,
) -> Floats:
    """Write the keys and values of the `stored` spans, and attend from `spans`.

    qkv is [tokens, query heads + 2 * heads, size], and rotation [tokens, cos and sin, size].
    """
    tokens, all_heads, size = qkv.shape
    out = np.empty((tokens, all_heads - 2 * heads, size), np.float32)
    for index in prange(len(stored)):
        _store(qkv, rotation, stored[index], layer, heads)
    # Later tokens see more slots, so tasks are dealt out in turn, not in runs.
    for thread in prange(threads):
        for task in range(np.int64(thread), heads * len(spans), threads):
            span = spans[task % len(spans)]
            _attend(qkv, rotation, span, layer, heads, task // len(spans), window, out)
    return out


@kernel()
def _head_address(span: Integers, layer: int, kind: int, heads: int, head: int, size: int) -> int:
    return int(span[CACHE] + ((layer * 2 + kind) * heads + head) * span[CAPACITY] * size * 2)


@kernel()
def address(matrix: Floats, row: int, column: int) -> int:
    """Take it inside the loop that uses it: Numba frees an array after its name's last use."""
    return int(np.int64(matrix.ctypes.data) + (row * matrix.shape[1] + column) * 4)


@kernel()
def _rotate(x: Floats, rotation: Floats, factor: np.float32, out: Floats) -> None:
    half = len(x) // 2
    for k in range(half):
        cos, sin = rotation[0, k] * factor, rotation[1, k] * factor
        out[k] = x[k] * cos - x[half + k] * sin
        out[half + k] = x[half + k] * cos + x[k] * sin


@kernel()
def _store(qkv: Floats, rotation: Floats, span: Integers, layer: int, heads: int) -> None:
    size, capacity = qkv.shape[2], span[CAPACITY]
    key = np.empty(size, np.float32)
    for head in range(heads):
        panels = (capacity // COLUMNS, size, COLUMNS)
        keys = carray(pointer(_head_address(span, layer, 0, heads, head, size)), panels, _H)
        values = carray(
            pointer(_head_address(span, layer, 1, heads, head, size)), (capacity, size), _H
        )
        for token in range(span[COUNT]):
            row, slot = span[ROW] + token, span[SLOT] + token
            _rotate(qkv[row, head - 2 * heads], rotation[row], _F(1), key)
            for k in range(size):
                keys[slot // COLUMNS, k, slot % COLUMNS] = half_bits(key[k])
                values[slot, k] = half_bits(qkv[row, head - heads, k])


@kernel()
def _attend(
    qkv: Floats,
    rotation: Floats,
    span: Integers,
    layer: int,
    heads: int,
    head: int,
    window: int,
    out: Floats,
) -> None:
    """One key head for one span. The query heads that share it are rows of the same product."""
    size, group, seen = qkv.shape[2], out.shape[1] // heads, span[SLOT] + span[COUNT]
    rows = span[COUNT] * group
    padded, width = -(-rows // ROWS) * ROWS, -(-seen // COLUMNS) * COLUMNS

    queries = np.zeros((padded, size), np.float32)
    for row in range(rows):
        token = span[ROW] + row // group
        query = qkv[token, head * group + row % group]
        _rotate(query, rotation[token], _F(size**-0.5), queries[row])

    scores = np.zeros((padded, width), np.float32)
    keys = _head_address(span, layer, 0, heads, head, size)
    for slot in range(0, width, COLUMNS):
        panel, ahead = keys + slot * size * 2, keys + (slot + COLUMNS) * size * 2
        for row in range(0, padded, ROWS):
            left, target = address(queries, row, 0), address(scores, row, slot)
            float_tile(left, size * 4, panel, 32, size, target, width * 4, ahead)

    owners = carray(pointer(span[OWNERS]), (seen,), np.int32)
    positions = carray(pointer(span[POSITIONS]), (seen,), np.int32)
    totals = np.empty(rows, np.float32)
    for row in range(rows):
        totals[row] = _weigh(scores[row], owners, positions, span[SLOT] + row // group, window)

    mixed = np.zeros((padded, size), np.float32)
    values = _head_address(span, layer, 1, heads, head, size)
    for slot in range(0, seen, _VALUE_BLOCK):
        depth = min(_VALUE_BLOCK, seen - slot)
        for row in range(0, padded, ROWS):
            for k in range(0, size, COLUMNS):
                weights, block = address(scores, row, slot), values + (slot * size + k) * 2
                target, ahead = address(mixed, row, k), block + depth * size * 2
                float_tile(weights, width * 4, block, size * 2, depth, target, size * 4, ahead)
    for row in range(rows):
        for k in range(size):
            token = span[ROW] + row // group
            out[token, head * group + row % group, k] = mixed[row, k] / totals[row]


@kernel()
def _weigh(
    scores: Floats, owners: NDArray[np.int32], positions: NDArray[np.int32], slot: int, window: int
) -> float:
    """Turn the scores that `slot` may see into softmax weights, less the sum, which it gives."""
    owner, newest, oldest = owners[slot], positions[slot], np.int32(positions[slot] - window)
    for k in range(len(owners)):
        mine = (owners[k] < 0) | (owners[k] == owner)
        visible = mine & (positions[k] <= newest) & (positions[k] > oldest)
        scores[k] += _F(0) if visible else _F(-1e30)
    top, total = peak(scores[: len(owners)]), _F(0)
    for k in range(len(owners)):
        scores[k] = exp(scores[k] - top)
        total += scores[k]
    return float(total)
