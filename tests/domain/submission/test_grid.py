import pytest

from domain.errors import InvalidInput
from domain.submission.grid import expand
from domain.submission.spec import Spec


def test_lists_of_values_give_every_combination_each_with_a_name():
    params = {"temperature": [0.7, 1], "top_k": 9, "stopping_words": ["\n", "###"]}
    fields = {"model_repo": "o/m", "generation_params": params, "formatter": ["chatml", "llama3"]}
    specs = [Spec.parse(each) for each in expand(fields)]
    assert [(s.generation_params.temperature, s.formatter) for s in specs] == [
        (temperature, formatter) for temperature in (0.7, 1) for formatter in ("chatml", "llama3")
    ]
    assert specs[0].model_name == "temperature 0.7, formatter chatml"
    assert all(s.generation_params.stopping_words == ["\n", "###"] for s in specs)


@pytest.mark.parametrize("name", ["stopping_words", "dry_sequence_breakers"])
def test_a_parameter_that_is_a_list_varies_only_as_a_list_of_lists(name):
    plain = {"generation_params": {name: ["a", "b"]}}
    assert expand(plain) == [plain]
    _, last = expand({"model_name": "Mine", "generation_params": {name: [["a"], []]}})
    assert last == {"model_name": f"Mine ({name} #2)", "generation_params": {name: []}}


@pytest.mark.parametrize(
    ("values", "message"),
    [([], "at least one"), ([1, 1], "no duplicates"), ([*range(33)], "33 points")],
)
def test_a_grid_with_no_values_duplicates_or_too_many_points_is_rejected(values, message):
    with pytest.raises(InvalidInput, match=message):
        expand({"generation_params": {"top_k": values}})
