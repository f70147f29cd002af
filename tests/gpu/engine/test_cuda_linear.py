"""Each CUDA layer against the dense product: on a GPU, and on a CPU with stand-in kernels."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.functional import linear
from torch.utils._python_dispatch import TorchDispatchMode

from domain.chat.params import GenerationParams
from gpu.engine import cuda_linear
from gpu.engine.compact_linear import UnpackingLinear
from gpu.engine.cuda_linear import MAX_KERNEL_ROWS, kernel_layer
from gpu.engine.scheduler import MAX_RUNNING
from gpu.model.packing import (
    FP8,
    QuantizedWeight,
    round_activations,
    round_to_fp8,
    round_to_nearest,
)
from tests.support.cuda_kernels import L40S, int4_kernels

# format, outputs, inputs, group size
SHAPES = [
    ("s0", 64, 512, None),
    ("s0", 24, 576, None),
    ("s0", 16, 96, None),
    ("q4", 64, 1152, 128),
    ("q4", 24, 576, 64),
    ("q4", 16, 96, 32),
    ("fp8", 64, 512, None),
    ("fp8", 48, 80, None),
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    with int4_kernels(), torch.inference_mode():
        yield torch.device(request.param)


def quantized(kind, outputs, inputs, group_size, device):
    torch.manual_seed(0)
    weight = (torch.randn(outputs, inputs) * torch.rand(outputs, 1)).to(device, torch.bfloat16)
    bits = 4 if kind == "q4" else 8
    return round_to_fp8(weight) if kind == "fp8" else round_to_nearest(
        weight, bits, group_size
    ), bits


def skip_without_kernel(kind, device):
    if kind == "fp8" and device.type == "cuda" and torch.cuda.get_device_capability() < L40S:
        pytest.skip("this GPU has no FP8 kernels")


def assert_matches_dense(layer, weight, bias, rows):
    x = torch.randn(1, weight.values.shape[1], rows).to(weight.values.device, torch.bfloat16).mT
    seen = round_activations(x.float()) if weight.values.dtype == FP8 else x.float()
    expected = linear(
        seen, weight.dequantize(torch.float32), bias if bias is None else bias.float()
    )
    actual = layer(x)
    assert (actual.dtype, actual.shape) == (torch.bfloat16, expected.shape)
    assert (actual - expected).norm() < 0.006 * expected.norm()  # bf16 rounds by up to 0.004


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_kernel_layer_gives_the_dense_product(device, shape, has_bias):
    skip_without_kernel(shape[0], device)
    weight, bits = quantized(*shape, device)
    bias = 5 * torch.randn(shape[1]).to(device, torch.bfloat16) if has_bias else None
    layer = kernel_layer(weight, bits, bias)
    for rows in (1, 17, MAX_KERNEL_ROWS, MAX_KERNEL_ROWS + 1):
        assert_matches_dense(layer, weight, bias, rows)


@pytest.mark.parametrize("rows", [MAX_KERNEL_ROWS, 2 * MAX_KERNEL_ROWS])
def test_every_int8_value_survives_its_split_into_halves(device, rows):
    values = torch.arange(-128, 128, dtype=torch.int8, device=device).repeat(8, 1)
    layer = kernel_layer(QuantizedWeight(values, torch.ones(8, 1, device=device)), 8, None)
    x = torch.eye(256, dtype=torch.bfloat16, device=device).repeat(rows // 256, 1)
    assert torch.equal(layer(x)[-256:].T, values.bfloat16())


@pytest.mark.parametrize(
    "shape",
    [
        ("s0", 12, 64, None),
        ("s0", 16, 70, None),
        ("q4", 12, 64, 32),
        ("fp8", 24, 64, None),
        ("fp8", 16, 72, None),
    ],
    ids=str,
)
def test_a_shape_without_a_kernel_is_unpacked_instead(device, shape):
    weight, bits = quantized(*shape, device)
    bias = 5 * torch.randn(shape[1]).to(device, torch.bfloat16)
    assert kernel_layer(weight, bits, bias) is None
    assert_matches_dense(UnpackingLinear(weight, bits, bias), weight, bias, 5)


@pytest.mark.parametrize(
    "shape",
    [("s0", 32768, 5120, None), ("q4", 5120, 32768, 128), ("fp8", 1024, 5120, None)],
    ids=str,
)
def test_no_decoding_step_of_a_24b_shape_makes_a_tensor_of_a_weights_size(monkeypatch, shape):
    """With fake tensors, torch checks the shapes and dtypes that the CUDA operators get."""
    monkeypatch.setattr(cuda_linear, "_place_values", cuda_linear._place_values.__wrapped__)
    [best_of] = (
        c.le for c in GenerationParams.model_fields["best_of"].metadata if hasattr(c, "le")
    )
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    _, outputs, inputs, _ = shape
    with FakeTensorMode(allow_non_fake_inputs=True):
        layer = kernel_layer(*quantized(*shape, "meta"), None)
        with Sizes():
            y = layer(
                torch.empty(1, MAX_RUNNING * best_of, inputs, dtype=torch.bfloat16, device="meta")
            )
    assert y.shape == (1, MAX_RUNNING * best_of, outputs)
    assert max(sizes) < outputs * inputs / 2
