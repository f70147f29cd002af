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
    return (values.T.contiguous().T if draw(st.booleans()) else values), bits


@st.composite
def weights(draw):
    """With the bits, and the size of a group."""
    group, groups = draw(st.sampled_from([1, 2, 8])), draw(st.integers(1, 3))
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
    original, packed = values.clone(), pack(values, bits)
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
    exact, kind = weight.double(), torch.finfo(weight.dtype)
    quantized = round_to_nearest(weight, bits, group)
    stored = unpack(pack(quantized.values, bits), bits, weight.shape[1])
    error = packing.Quantized(stored, quantized.scale).dequantize(torch.float64) - exact
    peak, worst = (
        each.abs().unflatten(1, (-1, group or weight.shape[1])).amax(-1) for each in (exact, error)
    )
    step = (2 * peak / (2**bits - 1)).clamp_min(kind.tiny)
    # The scale is rounded to the weight's type, which can clip the peak a little.
    assert (worst <= step / 2 + 2 * kind.eps * peak).all()


@given(weights(), st.integers(1, 50))
def test_the_size_of_a_slab_changes_nothing(case, slab):
    whole = round_to_nearest(*case)
    with patch.object(packing, "_SLAB", slab):
        sliced = round_to_nearest(*case)
    assert torch.equal(sliced.values, whole.values) and torch.equal(sliced.scale, whole.scale)
