from unittest.mock import patch

import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from gpu.model import packing
from gpu.model.packing import pack, round_to_nearest, unpack


@st.composite
def integers(draw):
    bits = draw(st.sampled_from([4, 8]))
    shape = draw(st.tuples(st.integers(1, 4), st.integers(1, 20)))
    elements = st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    values = torch.from_numpy(draw(arrays("int8", shape, elements=elements)))
    if draw(st.booleans()):
        values = values.T.contiguous().T  # column-major
    return values, bits


@st.composite
def weights(draw):
    """A weight matrix, a bit width and a group size."""
    group = draw(st.sampled_from([1, 2, 8]))
    groups = draw(st.integers(1, 3))
    shape = (draw(st.integers(1, 4)), group * groups)
    numbers = draw(arrays("float32", shape, elements=st.floats(-1, 1, width=32)))
    size = draw(st.sampled_from([1e-6, 0.02, 1, 1e4]))
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
    weight = (size * torch.from_numpy(numbers)).to(dtype)
    return weight, draw(st.sampled_from([4, 8])), draw(st.sampled_from([None, group]))


def bit_by_bit(row, bits):
    stream = "".join(f"{value + 2 ** (bits - 1):0{bits}b}"[::-1] for value in row)
    return [int(stream[start : start + 32][::-1], 2) for start in range(0, len(stream), 32)]


@given(integers())
def test_unpacking_undoes_packing_and_neither_changes_its_input(case):
    values, bits = case
    original = values.clone()
    packed = pack(values, bits)
    for _ in range(2):
        assert torch.equal(unpack(packed, bits, values.shape[1]), original)
    assert torch.equal(values, original)


@given(integers())
def test_packing_agrees_with_writing_out_every_bit(case):
    values, bits = case
    words = (pack(values, bits).long() & 0xFFFFFFFF).tolist()
    assert words == [bit_by_bit(row, bits) for row in values.tolist()]


@given(weights())
def test_no_weight_moves_by_more_than_half_a_step_of_its_group(case):
    weight, bits, group = case
    exact = weight.double()
    kind = torch.finfo(weight.dtype)
    quantized = round_to_nearest(weight, bits, group)
    stored = unpack(pack(quantized.values, bits), bits, weight.shape[1])
    error = packing.QuantizedWeight(stored, quantized.scale).dequantize(torch.float64) - exact
    groups = (-1, group or weight.shape[1])
    peak = exact.abs().unflatten(1, groups).amax(-1)
    worst = error.abs().unflatten(1, groups).amax(-1)
    step = (2 * peak / (2**bits - 1)).clamp_min(kind.tiny)
    # The scale is rounded to the weight's type, which can clip the peak a little.
    assert (worst <= step / 2 + 2 * kind.eps * peak).all()


@given(weights(), st.integers(1, 50))
def test_the_chunk_size_does_not_change_the_result(case, chunk):
    whole = round_to_nearest(*case)
    with patch.object(packing, "_CHUNK_WEIGHTS", chunk):
        sliced = round_to_nearest(*case)
    assert torch.equal(sliced.values, whole.values) and torch.equal(sliced.scale, whole.scale)
