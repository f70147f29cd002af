import numpy as np
import pytest

from gpu.engine import cpu_kernels
from gpu.engine.cpu_kernels.matmul import Panels, matmul
from gpu.engine.cpu_kernels.rows import exp

pytestmark = pytest.mark.skipif(not cpu_kernels.available(), reason="the kernels need AVX2")
random = np.random.default_rng(0)


def multiply(x, values):
    """Return the kernel's product and the exact one."""
    scale, bias = random.uniform(0.5, 2, (2, len(values))).astype(np.float32)
    ours = matmul(x.astype(np.float32), *Panels.of(values.astype(np.int8), scale, bias))
    return ours, x @ values.T * scale + bias


@pytest.mark.parametrize("rows", [1, 3, 4, 9, 64, 131])
@pytest.mark.parametrize(("outputs", "inputs"), [(16, 2), (48, 70), (160, 576)])
def test_a_product_of_any_size_is_nearly_exact(rows, outputs, inputs):
    values = random.integers(-128, 128, (outputs, inputs))
    ours, exact = multiply(random.normal(size=(rows, inputs)), values)
    assert np.abs(ours - exact).max() < 2e-4 * np.abs(exact).max()


def test_an_outlier_does_not_ruin_the_precision_of_other_activations():
    x, values = random.normal(size=(4, 576)), random.integers(-128, 128, (64, 576))
    x[:, 7], values[:, 7] = 500, 0  # At 8 bits, nearly all the others would round to zero.
    ours, exact = multiply(x, values)
    assert np.linalg.norm(ours - exact) < 0.01 * np.linalg.norm(exact)


def test_the_largest_possible_sum_does_not_overflow():
    ours, exact = multiply(np.ones((1, 28_672)), np.full((16, 28_672), -128))
    assert ours == pytest.approx(exact, rel=2e-3)


def test_zeros_stay_zeros_and_nan_stays_nan():
    x = np.zeros((2, 32))
    x[1, 5] = np.nan
    ours, exact = multiply(x, np.ones((16, 32)))
    np.testing.assert_allclose(ours, exact)


def test_exp_is_as_good_as_float32():
    points = np.linspace(-50, 50, 1001, dtype=np.float32)
    assert [exp(x) for x in points] == pytest.approx(np.exp(points), rel=1e-5, abs=0)
