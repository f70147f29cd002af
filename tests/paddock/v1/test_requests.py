"""What a request to `/v1` makes a real replica do, and what the caller is told."""

import json

import httpx2
import openai
import pytest

from tests.paddock.v1 import client_requests as sent
from tests.support.checkpoints import tokenizer

QUESTION = {"role": "user", "content": "Any ships tonight?"}
BEGUN = {"role": "assistant", "content": "Two of them, and both"}


def token(text):
    [number] = tokenizer().encode(text, add_special_tokens=False)
    return number


def events(response):
    *chunks, done = (event.data for event in httpx2.EventSource(response))
    assert done == "[DONE]"
    return [json.loads(chunk) for chunk in chunks]


@pytest.fixture
def post(local, model):
    def post(path, **fields):
        response = local.http.post(path, json={"model": model} | fields)
        assert response.status_code == 200, response.text
        return events(response) if fields.get("stream") else response.json()

    return post


@pytest.fixture
def chat(post):
    return lambda messages=(QUESTION,), **fields: post(
        "/v1/chat/completions", messages=messages, **fields
    )


@pytest.fixture
def prompt_for(chat, replica_calls):
    def prompt_for(*messages, **fields):
        chat(messages, **fields)
        return replica_calls[-1][1].model_input

    return prompt_for


def said(completion):
    return completion["choices"][0]["message"]["content"]


def test_a_system_message_after_the_history_comes_last_and_outlives_the_persona(
    chat, replica_calls
):
    persona = {"role": "system", "content": "Maren keeps a lighthouse. " * 2000}
    completion = chat([persona, QUESTION, {"role": "system", "content": "Answer briefly."}])
    [(_, reply)] = replica_calls
    *_, question, instruction, _ = reply.model_input.splitlines()
    assert (question, instruction.endswith("Answer briefly.")) == ("You: Any ships tonight?", True)
    assert completion["truncated"]["memory_characters"] > 50_000
    assert completion["warnings"] == [reply.truncated.warning]


def test_each_message_keeps_its_speaker(prompt_for):
    lines = prompt_for(
        {"role": "system", "content": "Any news?", "name": "example_user"},
        {"role": "system", "content": "None worth telling.", "name": "example_assistant"},
        {"role": "assistant", "content": "I keep the light.", "name": "Maren"},
        {"role": "assistant", "content": "I bake the bread.", "name": "Odo"},
        {"role": "user", "content": "Who keeps the light?"},
    ).splitlines()
    assert {"You: Any news?", "Odo: None worth telling."} <= set(lines)
    assert lines[-4:-1] == [
        "Maren: I keep the light.",
        "Odo: I bake the bread.",
        "You: Who keeps the light?",
    ]


@pytest.mark.parametrize(
    ("on_message", "on_request"),
    [
        ({}, {"continue_final_message": True, "add_generation_prompt": False}),
        ({}, {"continue_final_message": True}),
        ({}, {"add_generation_prompt": False}),
        ({}, {"continue_": True}),
        ({"prefix": True}, {}),
        ({"partial": True}, {}),
    ],
)
def test_a_reply_is_continued_on_request(prompt_for, on_message, on_request):
    prompt = prompt_for(QUESTION, BEGUN | on_message, **on_request)
    assert prompt.endswith("You: Any ships tonight?\nBot: Two of them, and both")


def test_without_a_flag_a_new_turn_follows_the_assistants_message(prompt_for):
    assert prompt_for(QUESTION, BEGUN).endswith("Bot: Two of them, and both\nBot:")


def test_only_a_continuation_keeps_its_leading_space(chat):
    only_the = {"logit_bias": {token(" the"): 100}, "max_tokens": 2}
    assert said(chat([QUESTION, BEGUN], continue_final_message=True, **only_the)) == " the the"
    assert said(chat([QUESTION, BEGUN], **only_the)) == "the the"


def test_other_servers_samplers_are_applied_and_0_and_minus_1_are_no_limit(chat, replica_calls):
    samplers = {"repetition_penalty": 1.1, "top_k": 0, "min_p": 0.05}
    completion = chat(**samplers, seed=1, max_tokens=-1, stop="")
    [(request, _)] = replica_calls
    assert request.params.model_dump(include=set(samplers)) == samplers
    assert (request.params.max_output_tokens, request.params.stopping_words) == (1024, ["\n"])
    assert completion["usage"]["completion_tokens"] > 8  # the submission's own limit
    assert completion["warnings"] == []


def test_a_sampler_changes_the_reply_under_any_of_its_names(chat):
    def reply(**fields):
        return said(chat(do_sample=False, max_new_tokens=30, **fields))

    names = ("repetition_penalty", "repeat_penalty", "rep_pen")
    [penalized] = {reply(**{name: 5}) for name in names}
    assert penalized != reply()


def test_tokens_are_biased_and_banned_in_each_servers_format(chat):
    a, b = token("a"), token("b")
    assert said(chat(logit_bias={a: 100, b: 50}, max_tokens=3)) == "aaa"
    assert said(chat(logit_bias=[[a, False], [b, 50]], max_tokens=3)) == "bbb"
    assert said(chat(logit_bias={a: 100, b: 50}, custom_token_bans=f"{a},1", max_tokens=3)) == "bbb"


def test_a_stop_with_doubled_braces_is_taken_literally(chat):
    assert said(chat(logit_bias={token("}"): 100}, max_tokens=1, stop="}}")) == "}"


def test_a_seed_repeats_a_reply_unless_it_is_minus_1(chat):
    assert said(chat(seed=0)) == said(chat(sampler_seed=0))
    assert len({said(chat(seed=-1)) for _ in range(4)}) > 1


def test_a_request_can_raise_the_input_budget(chat):
    long = [QUESTION] * 30
    assert chat(long)["truncated"]["messages"] > 0
    whole = chat(long, truncation_length=2048)
    assert (whole["truncated"], whole["usage"]["prompt_tokens"] > 256) == ({}, True)


@pytest.mark.parametrize("stream", [False, True])
def test_openais_client_gets_the_warnings_with_its_usual_response(local, model, stream):
    key = local.http.headers["Authorization"].removeprefix("Bearer ")
    client = openai.OpenAI(base_url=f"{local.url}/v1", api_key=key, max_retries=0)
    response = client.chat.completions.create(
        model=model,
        messages=[QUESTION] * 30,
        max_tokens=100_000,
        logit_bias={token("\n"): 100},
        stream=stream,
        extra_body={"temprature": 1},
    )
    last = list(response)[-1] if stream else response
    assert last.choices[0].finish_reason == "stop"
    assert last.warnings[:2] == [
        "These fields were ignored: temprature (did you mean temperature?).",
        "max_tokens was changed to 1,024, the limit for this model.",
    ]
    assert f"max_input_tokens: {last.truncated['messages']} messages" in last.warnings[2]


def test_a_text_completion_continues_the_prompt_as_it_is(post, replica_calls):
    prompt = "<|im_start|>user\nAny ships?<|im_end|>\nTwo, and"
    completion = post("/v1/completions", prompt=prompt, logit_bias={token(" the"): 100}, n=2)
    assert replica_calls[0][1].model_input == prompt
    assert completion["usage"]["prompt_tokens"] == len(tokenizer().encode(prompt))
    assert completion["object"] == "text_completion"
    assert [choice["text"] for choice in completion["choices"]] == [" the" * 8] * 2


def test_a_text_completion_stops_only_at_the_requests_own_words(post):
    def choice(**fields):
        line_breaks = {"prompt": ["Two"], "logit_bias": {token("\n"): 100}}
        return post("/v1/completions", **line_breaks, **fields)["choices"][0]["finish_reason"]

    assert (choice(), choice(stop=["", "\n\n"])) == ("length", "stop")


def test_a_long_prompt_loses_its_start_and_says_so(post, replica_calls):
    prompt = "The tide comes in. " * 500 + "The end"
    completion = post("/v1/completions", prompt=prompt)
    [(_, reply)] = replica_calls
    assert reply.model_input == prompt[completion["truncated"]["prompt_characters"] :] != prompt
    assert completion["warnings"] == [reply.truncated.warning]


@pytest.mark.parametrize("api_type", sent.SILLYTAVERN_TEXT)
def test_sillytaverns_text_completion_works_with_its_defaults(
    local, model, post, replica_calls, api_type
):
    list_path, path, body = sent.SILLYTAVERN_TEXT[api_type]
    assert [each["id"] for each in local.http.get(list_path).json()["data"]] == [model]

    whole = post(path, **body, model=None, seed=1)  # No model is chosen at first.
    [(request, _)] = replica_calls
    assert (request.params.top_p, request.params.stopping_words) == (0.95, sent.STOP)
    assert request.params.repetition_penalty == (1 if api_type == "generic" else 1.1)
    assert (whole["model"], whole["usage"]["completion_tokens"]) == (model, sent.TOKENS)

    chunks = post(path, **body, seed=1, stream=True)
    assert "".join(each["choices"][0]["text"] for each in chunks) == whole["choices"][0]["text"]
    # It takes any of these keys for an error.
    assert not any(each.keys() & {"error", "message", "detail"} for each in chunks)


def test_sillytaverns_chat_completion_works_with_its_defaults(chat, replica_calls):
    whole = chat(**sent.SILLYTAVERN_CHAT, seed=1)
    [(_, reply)] = replica_calls
    lines = reply.model_input.splitlines()
    assert all(
        any(line.endswith(message["content"]) for line in lines)
        for message in sent.SILLYTAVERN_CHAT["messages"]
    )
    assert whole["warnings"] == []
    chunks = chat(**sent.SILLYTAVERN_CHAT, seed=1, stream=True)
    assert "".join(each["choices"][0]["delta"].get("content", "") for each in chunks) == said(whole)


def test_open_webuis_chats_and_tasks_work(chat):
    *_, last = chat(**sent.OPEN_WEBUI_CHAT, stream=True)
    assert last["warnings"] == ["These fields were ignored: tools."]
    assert chat(**sent.OPEN_WEBUI_TASK, seed=1)["warnings"] == []
    assert chat(**sent.OPEN_WEBUI_ADVANCED)["warnings"] == [
        "These fields were ignored: reasoning_effort, repeat_last_n, num_thread."
    ]
