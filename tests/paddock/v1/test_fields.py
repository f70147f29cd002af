"""Which fields of a request to `/v1` are refused, reported or accepted."""

import json

import pytest

from domain.chat.param_names import UNSUPPORTED
from domain.submission.submission import Developer
from tests.support.in_process import ADA

USER = {"role": "user", "content": "Hi"}
ASSISTANT = {"role": "assistant", "content": "Well,"}


def post(client, path="/v1/chat/completions", **fields):
    body = {"model": "old-model_v1"} | ({"messages": [USER]} if "chat" in path else {}) | fields
    return client.post(path, content=json.dumps(body), headers={"Content-Type": "application/json"})


def refusal(response):
    assert response.status_code == 422, response.text
    return response.json()["error"]["message"]


def test_a_sampler_that_we_lack_is_refused_unless_it_is_off(site):
    ada = site.client(ADA)
    for name, off, on in [
        ("typical_p", 1.0, 0.9),
        ("tfs", 1, 0.95),
        ("top_a", 0, 0.2),
        ("mirostat_mode", 0, 2),
        ("top_n_sigma", -1, 1.5),
        ("smoothing_factor", 0.0, 0.3),
        ("dynamic_temperature", False, True),
        ("adaptive_target", -0.01, 0.5),
        ("num_beams", 1, 4),
        ("min_tokens", 0, 10),
        ("ignore_eos", False, True),
        ("banned_strings", [], ["shivers"]),
        ("grammar", "", 'root ::= "a"'),
        ("json_schema", {}, {"type": "object"}),
        ("tool_choice", "auto", {"type": "function", "function": {"name": "f"}}),
    ]:
        assert post(ada, **{name: off}).json()["warnings"] == [], name
        assert refusal(post(ada, **{name: on})).startswith(f"{name}: is not supported")


def test_no_sampler_that_a_spec_refuses_is_dropped_in_silence(site):
    ada = site.client(ADA)
    responses = {name: post(ada, **{name: 7}) for name in UNSUPPORTED}
    silent = {name for name, each in responses.items() if name not in each.text}
    # Each only tunes a sampler that is itself refused.
    assert silent == {
        *("mirostat_tau", "mirostat_eta", "smoothing_curve", "length_penalty"),
        *("dynatemp_low", "dynatemp_high", "dynatemp_exponent"),
    }


def test_bad_requests_are_refused_with_their_cause(site):
    ada = site.client(ADA)
    begun = {"messages": [USER, ASSISTANT]}
    for fields, cause in [
        ({"continue_final_message": True}, "its role must be assistant, not user"),
        ({"add_generation_prompt": False}, "add_generation_prompt: false continues the last"),
        (begun | {"continue_final_message": True, "add_generation_prompt": True}, "contradicts"),
        (begun | {"continue_final_message": False, "add_generation_prompt": False}, "contradicts"),
        ({"messages": [ASSISTANT | {"prefix": True}, USER]}, "only the last message"),
        ({"rep_pen": 1.1, "rep_pen_range": 512}, "rep_pen_range: repetition_penalty covers"),
        ({"best_of": 17, "stream": True}, "best_of: Input should be less than or equal to 16"),
        ({"min_p": 2}, "min_p: Input should be less than or equal to 1"),
        ({"logit_bias": {"the": 1}}, "logit_bias.the: Input should be a valid integer"),
        ({"response_format": {"type": "json_object"}}, "response_format: is not supported"),
        ({"path": "/v1/completions", "prompt": ["a", "b"]}, "batches of prompts"),
        ({"path": "/v1/completions", "prompt": [1]}, "token ids are not supported"),
        ({"path": "/v1/completions", "prompt": ""}, "prompt: "),
        ({"path": "/v1/completions", "prompt": "a", "echo": True}, "echo: is not supported"),
    ]:
        assert cause in refusal(post(ada, **fields))


def test_whatever_does_not_reach_the_model_is_reported(site):
    ada = site.client(ADA)
    for fields, report in [
        ({"user": "u", "logprobs": True, "metadata": None}, "ignored: logprobs, user."),
        ({"temperature_last": True, "add_bos_token": True}, "ignored: temperature_last."),
        ({"rep_pen": 1, "rep_pen_range": 512}, "ignored: rep_pen_range."),
        ({"rep_pen": 1.1, "rep_pen_range": 512, "num_ctx": 512}, "ignored: rep_pen_range."),
        ({"rep_pen": 1.1, "rep_pen_slope": 0.7}, "ignored: rep_pen_slope."),
        ({"max_new_tokens": 5, "max_tokens": 4}, "max_new_tokens (it disagrees with max_tokens)"),
        ({"max_completion_tokens": 5, "max_tokens": 4}, "max_tokens (it disagrees with max_comp"),
        (
            {"messages": [ASSISTANT | {"reasoning_content": "Hm"}] * 2},
            "messages.reasoning_content.",
        ),
        ({"messages": [{"role": "system", "name": "Narrator"}, USER]}, "ignored: messages.name."),
        ({"num_ctx": 10}, "max_input_tokens was changed to 256"),
        ({"truncation_length": 131_072}, "max_input_tokens was changed to 2,048"),
        ({f"field{number}": 1 for number in range(60)}, "field49 and 10 more."),
    ]:
        [warning] = post(ada, **fields).json()["warnings"]
        assert report in warning


def test_the_settings_of_a_sampler_that_is_off_are_not_checked(site):
    ada = site.client(ADA)
    assert post(ada, dry_multiplier=0, dry_base=0).json()["warnings"] == []
    assert "dry_base" in refusal(post(ada, dry_multiplier=0.8, dry_base=0))


def test_a_key_that_is_not_unicode_is_no_server_error(site):
    assert post(site.client(ADA), **{"\ud800": 1}).status_code in (200, 422)


def test_a_sampler_that_the_engine_lacks_is_refused(site):
    ada = site.with_settings(engine="vllm").client(ADA)
    assert "vLLM, has no XTC sampler" in refusal(post(ada, xtc_probability=0.5))


@pytest.mark.parametrize(
    ("caller", "cause"),
    [(ADA, "2 deployed submissions. Name one"), (Developer(uid="eve"), "0 deployed submissions")],
)
def test_a_request_needs_a_model_unless_the_caller_has_only_one(site, caller, cause):
    assert cause in refusal(post(site.client(caller), model=None))
