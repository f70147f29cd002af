import pytest

from domain.errors import InvalidInput
from domain.submission.endpoint import EndpointSpec, sampling_fields

SECRET = "0123456789abcdef"


def spec(**fields):
    return EndpointSpec.parse({"url": "http://host/v1", "model": "m"} | fields)


@pytest.mark.parametrize(
    ("params", "sent"),
    [
        ({}, {}),
        ({"temperature": 1.0, "top_k": 40}, {"temperature": 1.0, "top_k": 40}),
        ({"repetition_penalty": 1.0}, {"repetition_penalty": 1.0, "repeat_penalty": 1.0}),
        ({"dry_penalty_last_n": 0}, {"dry_penalty_last_n": -1}),
        ({"logit_bias": {"7": -100}, "best_of": 1}, {"logit_bias": {7: -100}}),
        ({"thinking": True, "max_thinking_tokens": 100}, {"max_tokens": 164}),
    ],
)
def test_a_stored_spec_sends_what_it_sets_even_at_paddocks_default(params, sent):
    stored = EndpointSpec.parse_json(spec(generation_params=params).model_dump_json())
    assert sampling_fields(stored.generation_params) == {"max_tokens": 64} | sent


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"url": "localhost:11434"}, "http or https URL"),
        ({"url": f"ftp://ann:{SECRET}@host"}, "http or https URL"),
        ({"url": f"http://ann:{SECRET}/x@host"}, "http or https URL"),
        ({"url": f"http://ann:80/{SECRET}@host"}, "%2F"),
        ({"url": "http://host:99999/v1"}, "http or https URL"),
        ({"url": "http://1.2.3.999/v1"}, "http or https URL"),
        ({"url": "http://ann:pw@host", "api_key": SECRET}, "not both"),
        ({"api_key": f"{SECRET}\nX: y"}, "printable ASCII"),
        ({"model": " "}, "model"),
        ({"generation_params": {"best_of": 8}}, "leave out best_of"),
        ({"generation_params": {"max_input_tokens": 512}}, "whole conversations"),
        ({"formatter": "chatml"}, "does not apply to an endpoint"),
        ({"temperature": 1}, "belongs inside generation_params"),
        ({"extra_body": {"stream": True}}, "which Paddock sets"),
        ({"extra_body": {"n_predict": 500}}, "max_output_tokens"),
        ({"extra_body": {"api_key": SECRET}}, "no secret"),
        ({"extra_body": {"x": [float("nan")]}}, "extra_body"),
        ({"extra_body": {"x": "\ud800"}}, "extra_body"),
        ({"extra_body": {"top_p": 1}, "generation_params": {"top_p": 0.5}}, "leave out top_p"),
        ({"extra_body": {"stop": "a"}, "generation_params": {"stopping_words": ["b"]}}, "out stop"),
        ({"price": {"input": 1}}, "price.output"),
        ({"concurrency": 0}, "concurrency"),
    ],
)
def test_a_bad_spec_is_refused_without_quoting_a_secret(fields, message):
    with pytest.raises(InvalidInput, match=message) as refusal:
        spec(**fields)
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"url": f"https://ann:{SECRET}@host:8/v1?v=1"}, "https://***@host:8/v1?***"),
        ({"url": f"https://host/{SECRET}/v1", "api_key": SECRET}, "https://host/***/v1"),
    ],
)
def test_a_spec_is_stored_and_printed_without_secrets(fields, shown):
    given = spec(**fields)
    assert given.model_dump()["url"] == shown
    assert SECRET not in given.model_dump_json() + repr(given) + repr(given.address)


def test_samplers_that_a_server_may_ignore_get_a_warning():
    assert spec(generation_params={"temperature": 0.5}).warnings() == []
    assert "Not in OpenAI's API: min_p." in spec(generation_params={"min_p": 0.1}).warnings()[0]
