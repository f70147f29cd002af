import pytest

from domain.chat.param_names import ALIASES, UNSUPPORTED
from domain.chat.params import GenerationParams
from domain.deployment.engines import check_engine_supports
from domain.errors import InvalidInput
from domain.submission.spec import Spec
from paddock.console import spec_form

ROLE_PLAY = {
    "top_k": 0,
    "repetition_penalty": 1.1,
    "dry_multiplier": 0.8,
    "dry_base": 2.0,
    "dry_allowed_length": 3,
    "dry_sequence_breakers": ["\n", "'", '"', "\\", "{user_name}"],
    "dry_penalty_last_n": 512,
    "xtc_threshold": 0.15,
    "xtc_probability": 0.5,
    "logit_bias": {7: -100.0, 12: 2.5},
}


def error_for(**fields):
    with pytest.raises(InvalidInput) as caught:
        GenerationParams.parse(fields)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "inside", "outside"),
    [
        ("repetition_penalty", [0.5, 10], [0, -1, 11, True]),
        ("dry_multiplier", [0, 5], [-0.1, float("inf")]),
        ("dry_base", [1, 4], [0.9]),
        ("dry_allowed_length", [1, 20], [0, 1.5]),
        ("dry_sequence_breakers", [[], ["\n"]], ["\n", '"a"', [""], [1], ["\0"], "[" * 5000]),
        ("dry_penalty_last_n", [-1, 0, 200_000], [-2]),
        ("xtc_threshold", [0, 1], [-0.1, 1.1]),
        ("xtc_probability", [0, 1], [-0.1, 50]),
        ("logit_bias", [{0: -100, 9: 100}], [{-1: 1}, {"the": 1}, {1: 101}, {1: False}, [1], "{"]),
    ],
)
def test_a_sampler_out_of_range_is_rejected_by_name(name, inside, outside):
    for value in inside:
        assert getattr(GenerationParams.parse({name: value}), name) == value
    for value in outside:
        assert error_for(**{name: value}).startswith(name)


def test_lists_and_mappings_may_be_sent_as_json_text():
    params = GenerationParams(dry_sequence_breakers=r'["\n", "\""]', logit_bias='{"7": -5}')
    assert (params.dry_sequence_breakers, params.logit_bias) == (["\n", '"'], {7: -5})


def test_the_samplers_survive_storage_and_the_submit_form():
    spec = Spec(model_repo="a/b", generation_params=ROLE_PLAY)
    assert spec.generation_params.model_dump(include=set(ROLE_PLAY)) == ROLE_PLAY
    assert Spec.parse_json(spec.model_dump_json()) == spec
    entered, _ = spec_form.read(spec_form.fields_of(spec))
    assert entered.generation_params == spec.generation_params


@pytest.mark.parametrize("before", [{}, {"repetition_penalty": 1.2}])
def test_null_resets_a_sampler_whether_or_not_it_was_set(before):
    spec = Spec(model_repo="a/b", generation_params=before)
    reset = spec.with_overrides({"generation_params": {"repetition_penalty": None}})
    assert reset.generation_params == GenerationParams()


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("max_tokens", "max_output_tokens"),
        ("max_new_tokens", "max_output_tokens"),
        ("num_predict", "max_output_tokens"),
        ("maxOutputTokens", "max_output_tokens"),
        ("stop", "stopping_words"),
        ("stopSequences", "stopping_words"),
        ("n", "best_of"),
        ("rep_pen", "repetition_penalty"),
        ("repeat-penalty", "repetition_penalty"),
        ("temp", "temperature"),
        ("max_context_length", "max_input_tokens"),
        ("enable_thinking", "thinking"),
    ],
)
def test_another_tools_name_points_to_the_right_field(key, meant):
    assert error_for(**{key: 1}) == f"unknown key {key!r} (did you mean {meant!r}?)."


@pytest.mark.parametrize("key", ["typical_p", "top_a", "mirostat_tau", "rep_pen_range"])
def test_a_sampler_that_we_lack_is_not_taken_for_a_typo(key):
    assert error_for(**{key: 1}).startswith(f"{key!r} is not supported (the closest is ")


def test_every_alias_leads_to_a_field_and_hides_none():
    fields = set(GenerationParams.model_fields)
    assert set(ALIASES.values()) <= fields
    assert not fields & {*ALIASES, *UNSUPPORTED}


@pytest.mark.parametrize("name", ["dry_multiplier", "xtc_probability", "temperature"])
def test_vllm_refuses_what_it_lacks(name):
    params = GenerationParams(**{name: 3 if name == "temperature" else 0.5})
    check_engine_supports("builtin", params)
    with pytest.raises(InvalidInput, match=f"{name}: .*vLLM"):
        check_engine_supports("vllm", params)


def test_vllm_takes_the_settings_of_samplers_that_are_off():
    off = ROLE_PLAY | {"dry_multiplier": 0, "xtc_probability": 0}
    assert check_engine_supports("vllm", GenerationParams(**off)) is None
