"""`paddock prompt`, and the same prompts from a deployed model."""

import json

import pytest
from transformers import AutoTokenizer

from domain.submission.submission import ADMIN
from tests.support.checkpoints import CHATML, save_classifier, save_model

# As in Mistral Nemo's template, the persona joins the last user message, and roles must alternate.
JOINS_LAST_TURN = (
    "{% set system = messages[0].content ~ '\n\n' if messages[0].role == 'system' else '' %}"
    "{{ bos_token }}{% for m in messages[1 if system else 0:] %}"
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('alternate') }}"
    "{% elif m.role == 'user' %}[INST]{{ system if loop.last }}{{ m.content }}[/INST]"
    "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
NO_SYSTEM = (
    "{{ raise_exception('no system') if 'system' in messages | map(attribute='role') }}" + CHATML
)
DROPS_SYSTEM = "{% set messages = messages | rejectattr('role', 'eq', 'system') %}" + CHATML
SPEC = {"formatter": "chat_template"}


def messages(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


def with_template(folder, template, **changes):
    save_model(folder, **changes)
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.fixture
def show(local, tmp_path):
    def run(model, *conversations, spec=SPEC):
        (tmp_path / "spec.json").write_text(json.dumps(spec))
        lines = (json.dumps({"messages": each}) for each in conversations)
        (tmp_path / "chats.jsonl").write_text("\n".join(lines))
        chats = ["--conversations", tmp_path / "chats.jsonl"] if conversations else []
        done = local.cli("prompt", model, "--spec", tmp_path / "spec.json", *chats, "--json")
        return json.loads(done.stdout) if done.returncode == 0 else done.stderr

    return run


@pytest.mark.parametrize(
    ("template", "given", "adapted"),
    [
        (JOINS_LAST_TURN, ["s Kind.", "u Hi", "a Yo", "u Well?"], None),
        (
            JOINS_LAST_TURN,
            ["s Kind.", "a Yo", "u Hi"],
            ["s Kind.", "u [Start the chat.]", "a Yo", "u Hi"],
        ),
        (JOINS_LAST_TURN, ["u Hi", "u Well?", "s Be brief."], ["u Hi\n\nWell?\n\nBe brief."]),
        (NO_SYSTEM, ["s Kind.", "u Hi"], ["u Kind.\n\nHi"]),
        (NO_SYSTEM, ["s Kind.", "a Yo", "u Hi"], ["u Kind.", "a Yo", "u Hi"]),
        (CHATML, ["s Kind.", "a Yo", "u Hi", "s Be brief."], None),
        (DROPS_SYSTEM, ["u Hi", "a Yo", "u Well?", "s Go."], ["u Hi", "a Yo", "u Well?\n\nGo."]),
    ],
)
def test_messages_are_adapted_only_as_far_as_the_template_demands(
    show, tmp_path, template, given, adapted
):
    model = with_template(tmp_path / "model", template)
    tokenizer = AutoTokenizer.from_pretrained(model)
    chat = messages(*adapted or given)
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert show(model, messages(*given)) == [
        {"prompt": text, "tokens": len(tokens), "truncated": {}}
    ]


def test_in_a_group_each_message_carries_its_speakers_name(show, tiny):
    chat = messages("a I keep the light.", "a I bake.", "u Who keeps it?")
    chat[0]["name"], chat[1]["name"] = "Maren", "Odo"
    (shown,) = show(tiny, chat)
    assert "assistant\nMaren: I keep the light.<|im_end|>" in shown["prompt"]
    assert "assistant\nOdo: I bake.<|im_end|>" in shown["prompt"]
    assert "user\nWho keeps it?<|im_end|>" in shown["prompt"]


def test_it_downloads_no_weights_and_has_an_example(show, hub_server, tmp_path):
    model = save_model(tmp_path / "model", vocab_size=50_000)
    repo = hub_server.publish("team/only-the-prompt", model)
    (shown,) = show("team/only-the-prompt", spec={})
    assert shown["prompt"].endswith("You: Is the lamp lit?\nMaren:")
    assert "model.safetensors" not in repo.downloads


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "has no chat template"),
        ("{% for m in messages %}", "Unexpected end of template"),
        ("{{ bos_token }}", "leaves messages out"),
    ],
)
def test_a_template_that_cannot_work_is_refused_with_its_cause(
    show, local, tmp_path, template, cause
):
    model = with_template(tmp_path / "model", template or "")
    if template is None:
        (model / "chat_template.jinja").unlink()
    assert cause in show(model)
    failure = local.settled(local.submit(model, **SPEC))["failure"]
    assert (failure["stage"], cause in failure["cause"]) == ("inspect", True)


def test_a_deployed_model_gets_the_prompt_that_was_shown(show, local, tmp_path):
    """The template is in chat_template.json, and misbehaves on one message."""
    model = save_model(tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    bomb = (
        "{% if messages[-1].content == 'bomb' %}{{ 'a' * (messages | length * 10**9) }}{% endif %}"
    )
    (model / "chat_template.json").write_text(json.dumps({"chat_template": bomb + JOINS_LAST_TURN}))
    params = {"max_input_tokens": 256}
    ranker = {
        "reward_repo": str(save_classifier(tmp_path / "ranker")),
        "reward_formatter": "chat_template",
    }
    name = local.submit(model, params=params, **SPEC, **ranker)
    assert local.decided(name)["formatter"]["use_chat_template"]

    def chat(*texts):
        history = [
            {"sender": ["user", "Bot"][n % 2], "message": text} for n, text in enumerate(texts)
        ]
        return local.chat(name, memory="Kind. " * 200, chat_history=history)

    refused = chat("bomb")
    assert (refused.status_code, "too much time or memory" in refused.text) == (422, True)

    reply = chat("Hi " * 200, "Yo", "Well?").json()
    conversation = messages("s " + "Kind. " * 200, "u " + "Hi " * 200, "a Yo", "u Well?")
    (shown,) = show(model, conversation, spec=SPEC | {"generation_params": params})
    assert shown == {
        "prompt": reply["model_input"],
        "tokens": reply["input_tokens"],
        "truncated": reply["truncated"],
    }
    assert reply["truncated"].keys() == {"messages", "memory_characters"}
    assert reply["reward_input"].endswith("Well?<|im_end|>\n<|im_start|>assistant\n")
    assert "Left out to fit max_input_tokens" in local.cli("chat", name, "Hi " * 500).stderr

    edited = {"formatter": {"response_template": "Reply:"}}
    again = local.http.post(f"/models/{name}/resubmit", json=edited).json()
    assert "use_chat_template" not in again["formatter"]
    local.tear_down(name, again["submission_id"])


def test_a_broken_placeholder_is_a_warning_in_the_response_and_the_log(site):
    spec = {"model_repo": "team/model", "formatter": {"memory_template": "{memory\n"}}
    record = site.client(ADMIN).post("/models/submit", json=spec).json()
    (warning,) = record["warnings"]
    assert warning.startswith("formatter.memory_template: '{memory' is not a placeholder")
    log = site.client(ADMIN).get(f"/models/{record['submission_id']}").json()["logs"]
    assert ("WARNING", warning) in [(line["level"], line["entry"]) for line in log]
