import pytest

from domain.chat.formatter import PRESETS
from domain.chat.params import GenerationParams
from domain.errors import InvalidInput
from domain.submission.spec import Spec

TOKEN = "hf_verysecret"


def spec(**fields):
    return Spec.parse({"model_repo": "owner/model", **fields})


def error_for(**fields):
    with pytest.raises(InvalidInput) as caught:
        spec(**fields)
    return str(caught.value)


def test_a_repo_alone_gets_the_documented_defaults():
    assert spec().quantization == "auto"
    assert spec().generation_params.model_dump() == {
        "temperature": 1.0,
        "top_p": 1.0,
        "min_p": 0.0,
        "top_k": 40,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "stopping_words": ["\n"],
        "max_input_tokens": 1024,
        "max_output_tokens": 64,
        "best_of": 8,
        "reward_max_token_input": 256,
    }


@pytest.mark.parametrize(
    ("written", "repo", "revision"),
    [
        (" owner/model\n", "owner/model", None),
        ("https://huggingface.co/owner/model/", "owner/model", None),
        ("hf.co/owner/model.git", "owner/model", None),
        ("https://huggingface.co/owner/model?library=vllm", "owner/model", None),
        ("https://huggingface.co/owner/model/blob/v2/config.json", "owner/model", "v2"),
        ("https://huggingface.co/owner/model/tree/refs%2Fpr%2F7", "owner/model", "refs/pr/7"),
        ("/models/tiny/", "/models/tiny", None),
    ],
)
def test_a_repo_is_read_as_people_paste_it(written, repo, revision):
    read = spec(model_repo=written)
    assert (read.model_repo, read.revision) == (repo, revision)


@pytest.mark.parametrize(
    "repo", ["", "model", "a/b/c", "../model", "a b/c", "hf.co/datasets/owner/name", 7]
)
def test_an_invalid_model_repo_is_rejected(repo):
    assert error_for(model_repo=repo).startswith("model_repo: ")


@pytest.mark.parametrize(
    ("name", "inside", "outside"),
    [
        ("temperature", [0, 5], [-0.1, float("nan"), float("inf"), "hot", True]),
        ("top_p", [0.01, 1], [0, 1.01]),
        ("min_p", [0, 1], [-0.01, 1.01]),
        ("top_k", [-1, 0, 1], [-2, 1.5, True]),
        ("presence_penalty", [-2, 2], [-2.1, 2.1]),
        ("frequency_penalty", [-2, 2], [-2.1, 2.1]),
        ("max_input_tokens", [256, 32768], [255, 32769]),
        ("max_output_tokens", [1, 4096], [0, 4097]),
        ("best_of", [1, 16], [0, 17]),
        ("stopping_words", [[], ["{user_name}:"]], ["\n", [""], ["\0"], ["\ud800"]]),
    ],
)
def test_a_parameter_out_of_range_is_rejected_by_name(name, inside, outside):
    for value in inside:
        assert getattr(spec(generation_params={name: value}).generation_params, name) == value
    for value in outside:
        assert error_for(generation_params={name: value}).startswith(f"generation_params.{name}")


@pytest.mark.parametrize(
    ("fields", "hint"),
    [
        ({"quantisation": "q4"}, "did you mean 'quantization'?"),
        ({"generation_params": {"Temprature": 1}}, "did you mean 'temperature'?"),
        ({"formatter": {"bot_templte": ""}}, "did you mean 'bot_template'?"),
        ({"formatter": "chatlm"}, "did you mean 'chatml'?"),
        ({"temperature": 1}, "belongs inside generation_params"),
        ({"generation_params": {"max_tokens": 9}}, "did you mean 'max_output_tokens'?"),
        ({"formatter": {"bot_template": "{msg}"}}, "formatter.bot_template: unknown placeholder"),
    ],
)
def test_an_unknown_name_is_rejected_with_the_nearest_valid_one(fields, hint):
    assert hint in error_for(**fields)


def test_blank_form_fields_and_the_old_clients_extras_change_nothing():
    assert spec(revision="", formatter=None, platform="vllm", cluster_name="x") == spec()


def test_a_name_is_one_line_and_may_hold_joined_emoji():
    assert spec(model_name="👩\u200d🚀").model_name == "👩\u200d🚀"
    assert error_for(model_name="two\nlines").startswith("model_name: ")


def test_a_section_may_be_pasted_as_text():
    pasted = spec(generation_params=r"{'top_k': 80, 'stopping_words': ['\n', 'You:']}")
    assert pasted == spec(generation_params={"top_k": 80, "stopping_words": ["\n", "You:"]})


@pytest.mark.parametrize(
    ("word", "meant"), [("<|eot_id|>,", "<|eot_id|>"), ("</s> ", "</s>"), ("\\n", "\n")]
)
def test_a_stopping_word_with_a_likely_typo_is_kept_with_a_warning(word, meant):
    words = ["\n", "You:", "<|im_end|>", word]
    params = GenerationParams(stopping_words=words)
    assert params.stopping_words == words
    assert params.warnings() == [
        f"The stopping word {word!r} is unlikely to match. Did you mean {meant!r}?"
    ]


def test_the_token_is_in_no_dump():
    private = spec(hf_auth_token=f" {TOKEN}\n")
    assert private.hf_auth_token.get_secret_value() == TOKEN
    assert TOKEN not in f"{private} {private!r} {private.model_dump_json()}"
    assert "hf_auth_token" not in private.model_dump()


@pytest.mark.parametrize(
    "fields",
    [
        {"hf_auth_token": f"{TOKEN} é"},
        {"hf_auth_token": [TOKEN]},
        {"hf_token": TOKEN},
        {"hf_auth_token": TOKEN, "model_repo": None},
    ],
)
def test_the_token_is_in_no_error(fields):
    assert TOKEN not in error_for(**fields)


WARM = {"temperature": 1.2, "top_k": 80}


@pytest.mark.parametrize(
    ("before", "overrides", "after"),
    [
        (
            {"generation_params": WARM},
            {"generation_params": {"top_k": 5}},
            {"generation_params": WARM | {"top_k": 5}},
        ),
        (
            {"generation_params": WARM},
            {"generation_params": "{'top_k': 5}"},
            {"generation_params": WARM | {"top_k": 5}},
        ),
        (
            {"generation_params": WARM},
            {"generation_params": {"temperature": None}},
            {"generation_params": {"top_k": 80}},
        ),
        ({"generation_params": WARM}, {"generation_params": None}, {}),
        ({}, {"formatter": "chatml"}, {"formatter": "chatml"}),
        ({"revision": "v1"}, {"gpu": "l40s"}, {"revision": "v1", "gpu": "l40s"}),
        ({"revision": "v1"}, {"model_repo": "other/model"}, {"model_repo": "other/model"}),
    ],
)
def test_overrides_change_only_what_they_name(before, overrides, after):
    assert spec(**before).with_overrides(overrides) == spec(**after)


def test_overriding_one_template_of_a_preset_keeps_its_others():
    changed = spec(formatter="chatml").with_overrides({"formatter": {"prompt_template": ""}})
    assert changed.formatter == PRESETS["chatml"].model_copy(update={"prompt_template": ""})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"generation_params": {"best_of": 17}}, "generation_params.best_of"),
        ({"generation_params": {"bestof": None}}, "did you mean 'best_of'"),
        ({"generation_params": "{'best_of': "}, "generation_params: line 1"),
        ({"revison": None}, "did you mean 'revision'"),
    ],
)
def test_overrides_are_checked_like_a_spec(overrides, message):
    with pytest.raises(InvalidInput, match=message):
        spec().with_overrides(overrides)


def test_thinking_may_stand_at_the_top_of_a_spec():
    fields = {"model_repo": "a/b", "thinking": True, "generation_params": {"best_of": 2}}
    spec = Spec.parse(fields)
    assert (spec.generation_params.thinking, spec.generation_params.best_of) == (True, 2)
    assert not spec.with_overrides({"thinking": False}).generation_params.thinking


def test_another_tools_name_at_the_top_of_a_spec_points_inside_generation_params():
    with pytest.raises(InvalidInput, match="'max_output_tokens', inside generation_params"):
        Spec.parse({"model_repo": "a/b", "max_new_tokens": 5})
