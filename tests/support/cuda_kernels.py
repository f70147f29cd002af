"""Stands in for a GPU, so that the engine's CUDA layers run on a CPU.

torch's int4 operators exist only for CUDA. These follow its int4mm.cu: the same checks and the
same tiles, index by index. The product itself is torch's CPU variant of the kernel.
"""

from contextlib import contextmanager

import torch

from domain.deployment.gpu_memory import Gpu

A5000 = (8, 6)
L40S = (8, 9)


@contextmanager
def int4_kernels():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_convert_weight_to_int4pack", _convert, "CPU")
        library.impl("_weight_int4pack_mm", _multiply, "CPU")
        yield


def pretend_gpu(monkeypatch, free, total=None, capability=A5000):
    """The engine plans for this GPU and computes in bf16, but its tensors stay on the CPU."""
    gpu = Gpu(free, total or free, capability)
    monkeypatch.setattr("gpu.engine.memory.measure_gpu", lambda _: gpu)
    monkeypatch.setattr("gpu.model.lazy_model.compute_dtype", lambda _: torch.bfloat16)


def _sources(outputs, pairs, inner):
    """For each word of the tiles: the row that it comes from, and its four bytes' columns."""
    sizes = (outputs // 8, pairs * 2 // (inner * 16), 32, inner // 2)
    tile, outer, thread, word = torch.meshgrid(*map(torch.arange, sizes), indexing="ij")
    first = (outer * inner + 2 * word) * 8 + thread % 4
    return tile * 8 + thread // 4, [first, first + 4, first + 8, first + 12]


def _convert(pairs, inner):
    assert pairs.dtype == torch.uint8
    assert pairs.is_contiguous()
    assert inner in (2, 4, 8)
    assert pairs.shape[1] * 2 % (inner * 16) == 0
    row, columns = _sources(*pairs.shape, inner)
    words = torch.zeros(row.shape, dtype=torch.int32)
    for place, column in enumerate(columns):
        byte = pairs[row, column].int()
        words |= (byte & 15) << (16 + 4 * place) | (byte >> 4) << (4 * place)
    return words


def _multiply(x, tiles, group_size, scales_and_zeros):
    outputs, inputs, inner = 8 * len(tiles), x.shape[1], 2 * tiles.shape[3]
    assert x.dtype == scales_and_zeros.dtype == torch.bfloat16
    assert all(tensor.is_contiguous() for tensor in (x, tiles, scales_and_zeros))
    assert tiles.shape[1:3] == (inputs // (inner * 16), 32)
    assert group_size in (32, 64, 128, 256)
    assert inputs % group_size == 0
    assert scales_and_zeros.shape == (inputs // group_size, outputs, 2)
    padding = -outputs % 16  # which only the CPU variant needs
    values = torch.zeros(outputs + padding, inputs, dtype=torch.int32)
    row, columns = _sources(outputs, inputs // 2, inner)
    for place, column in enumerate(columns):
        values[row, 2 * column] = tiles >> (4 * place) & 15
        values[row, 2 * column + 1] = tiles >> (16 + 4 * place) & 15
    packed = torch._convert_weight_to_int4pack_for_cpu(values, inner)
    padded = torch.nn.functional.pad(scales_and_zeros, (0, 0, 0, padding))
    return torch._weight_int4pack_mm_for_cpu(x, packed, group_size, padded)[:, :outputs].clone()
