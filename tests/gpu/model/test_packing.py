import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from gpu.model.packing import pack, round_to_nearest, unpack


def test_values_are_offset_and_fill_a_word_from_its_low_bits():
    values = torch.tensor([[-8, -7, 0, 1, 2, 3, 4, 7]], dtype=torch.int8)
    assert pack(values, 4).item() & 0xFFFFFFFF == 0xFCBA9810


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("width", [1, 7, 64, 70])
def test_packing_matches_compressed_tensors_and_can_be_undone(bits, width):
    values = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (50, width), dtype=torch.int8)
    assert torch.equal(pack(values, bits), pack_to_int32(values, bits))
    assert torch.equal(unpack(pack(values, bits), bits, width), values)


def test_each_row_gets_its_own_scale():
    weight = torch.tensor([[-127.5, 10.2, 0.0], [0.51, -0.1, 0.2], [0.0, 0.0, 0.0]])
    quantized = round_to_nearest(weight, bits=8)
    assert quantized.scale[:2, 0].tolist() == pytest.approx([1.0, 0.004])
    assert quantized.values.tolist() == [[-128, 10, 0], [127, -25, 50], [0, 0, 0]]
