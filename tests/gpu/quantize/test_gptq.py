import pytest
import torch

from gpu.model.packing import round_to_nearest
from gpu.quantize.gptq import Sensitivity, clipped_scale, gptq


def output_error(quantized, weight, inputs):
    return float((inputs @ (quantized.dequantize(torch.float32) - weight).T).square().mean())


def test_later_columns_make_up_for_rounding_on_inputs_that_calibration_never_saw():
    torch.manual_seed(0)
    weight, mixing = torch.randn(32, 320), torch.randn(40, 320)
    seen, unseen = torch.randn(2, 2000, 40) @ mixing + torch.randn(2, 2000, 320)
    ours = gptq(weight, Sensitivity.of(seen), bits=4, group=64)
    assert (ours.values.min(), ours.values.max(), ours.scale.shape) == (-8, 7, (32, 5))
    plain = round_to_nearest(weight, bits=4, group=64)
    assert output_error(ours, weight, unseen) < 0.5 * output_error(plain, weight, unseen)


def test_inputs_that_never_fire_and_weights_of_zero_do_no_harm():
    weight = torch.zeros(2, 32)
    weight[0] = torch.linspace(-1, 1, 32)
    quantized = gptq(weight, Sensitivity.of(torch.zeros(8, 32)), bits=4, group=32)
    torch.testing.assert_close(quantized.dequantize(torch.float32), weight, atol=0.15, rtol=0)


def test_a_large_weight_is_clipped_when_its_input_hardly_matters():
    weight, power = torch.linspace(-1, 1, 32)[None].clone(), torch.ones(32)
    weight[0, 0], power[0] = 3.0, 1e-6
    assert clipped_scale(weight, power, bits=4, group=32).item() == pytest.approx(0.7 * 3 / 7.5)
