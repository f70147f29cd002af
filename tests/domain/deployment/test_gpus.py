import pytest

from domain.deployment.artifact import ModelFacts
from domain.deployment.gpus import GpuClass, place
from domain.errors import UnusableModel

CLASSES = {
    "big": GpuClass(name="Big", memory_gb=48),
    "small": GpuClass(name="Small One", memory_gb=24),
    "twin": GpuClass(name="Twin", memory_gb=24),
}


def model(billions):
    count = int(billions * 1e9)
    return ModelFacts(architecture="A", num_parameters=count, context_length=None, s0_bytes=count)


@pytest.mark.parametrize(
    ("billions", "ranker", "asked", "expected"),
    [
        (21, None, "auto", ("small", "s0")),  # 21 GB is within 90% of 24.
        (22, None, "auto", ("big", "s0")),
        (21, model(1), "auto", ("big", "s0")),
        (70, None, "auto", ("big", "q4")),
        (22, None, "q4", ("small", "q4")),
        (21, None, "fp8", ("small", "fp8")),
        (22, None, "fp8", ("big", "fp8")),
        (11, None, "none", ("big", "none")),
    ],
)
def test_a_model_gets_the_mildest_quantization_on_the_smallest_class(
    billions, ranker, asked, expected
):
    assert place(CLASSES, model(billions), ranker, asked, lambda _: 0) == expected


def test_cost_only_breaks_ties_between_equal_sizes():
    costs = {"big": 0, "small": 2, "twin": 1}
    assert place(CLASSES, model(1), None, "auto", lambda p: costs[p.gpu_class]).gpu_class == "twin"


@pytest.mark.parametrize(
    ("asked", "remedy"), [("auto", "smaller model"), ("s0", "quantization q4")]
)
def test_a_model_that_fits_nowhere_is_rejected_with_the_sizes(asked, remedy):
    with pytest.raises(UnusableModel, match=f"big has 48 GB.*{remedy}"):
        place(CLASSES, model(120), None, asked, lambda _: 0)


def test_nodes_are_found_by_their_product_label_unless_a_selector_is_given():
    assert CLASSES["small"].selector == {"nvidia.com/gpu.product": "Small-One"}
    assert GpuClass(name="A", memory_gb=1, node_selector={"a": "b"}).selector == {"a": "b"}
