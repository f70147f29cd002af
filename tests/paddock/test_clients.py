"""Clients that know nothing of Paddock: OpenAI's package, and what Chaiverse's sends and reads."""

import re
from datetime import datetime

import httpx
import openai
import pytest

from tests.support.platform import SMALL, until

CHAT = {
    "memory": "Kind.",
    "prompt": "A scene.",
    "chat_history": [
        {"sender": "Mar_en", "message": "Hi."},
        {"sender": "user", "message": "Hello!"},
    ],
    "bot_name": "Mar_en",
    "user_name": "You",
}
MESSAGES = [
    {"role": "system", "content": "Kind."},
    {"role": "user", "content": [{"type": "text", "text": "Hello!"}]},
]


@pytest.fixture(scope="module")
def key(local):
    return local.json("keys", "create", "client")["key"]


@pytest.fixture(scope="module")
def chaiverse(local, key):
    """For that client, success is exactly 200 with JSON."""
    http = local.client(key)

    def call(method, path, body=None, **query):
        response = http.request(method, path, json=body, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    call.http = http
    return call


@pytest.fixture(scope="module")
def name(local, chaiverse, hub_server, tiny):
    hub_server.publish("client/tiny", tiny)
    sampling = {"temperature": 1.0, "top_p": 0.99, "top_k": 40, "presence_penalty": 0.0}
    templates = {
        "memory_template": "{memory}\n",
        "prompt_template": "{prompt}\n",
        "response_template": "{bot_name}:",
    }
    templates |= {
        "bot_template": "{bot_name}: {message}\n",
        "user_template": "{user_name}: {message}\n",
    }
    spec = {
        "model_repo": "client/tiny",
        "generation_params": SMALL | sampling,
        "model_name": "Tiny",
    }
    spec |= {
        "formatter": templates,
        "reward_formatter": templates,
        "platform": "vllm",
        "cluster_name": None,
    }
    made, logs = chaiverse("POST", "/models/submit", spec)["submission_id"], []

    def polled():
        info = chaiverse("GET", f"/models/{made}")
        assert info["logs"][: len(logs)] == logs
        logs[:] = info["logs"]
        return info["status"] in ("deployed", "failed", "inactive")

    until(polled)
    local.settled(made)
    yield made
    local.tear_down(*chaiverse("GET", "/models/"))


@pytest.fixture
def client(local, key):
    return openai.OpenAI(base_url=f"{local.url}/v1", api_key=key, max_retries=0)


def test_openai_lists_models_and_chats_streaming_and_not(client, chaiverse, name):
    assert (
        [model.id for model in client.models.list()] == [client.models.retrieve(name).id] == [name]
    )
    whole = client.chat.completions.create(model=name, messages=MESSAGES, seed=3, user="ignored")
    plain = {"memory": "Kind.", "chat_history": CHAT["chat_history"][1:], "seed": 3}
    own = chaiverse("POST", f"/models/{name}/chat", plain)
    assert (whole.choices[0].message.content, whole.usage.prompt_tokens) == (
        own["model_output"],
        own["input_tokens"],
    )

    options = {"seed": 3, "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(model=name, messages=MESSAGES, **options) as stream:
        said = "".join(event.delta for event in stream if event.type == "content.delta")
        assert (said, stream.current_completion_snapshot.usage) == (
            own["model_output"],
            whole.usage,
        )


def test_openai_parameters_override_the_submissions(client, name):
    def ask(**options):
        return client.chat.completions.create(model=name, messages=MESSAGES, **options)

    short = ask(max_completion_tokens=2, n=3, temperature=0)
    assert (short.usage.completion_tokens, {c.finish_reason for c in short.choices}) == (
        6,
        {"length"},
    )
    text = ask(temperature=0, max_tokens=20).choices[0].message.content
    stopped = ask(
        temperature=0, max_tokens=100_000, stop=(word := re.findall("[a-z]+", text)[-1])
    ).choices[0]
    assert text.partition(word)[0].startswith(stopped.message.content)
    assert stopped.finish_reason == "stop"


def test_openai_gets_its_own_kinds_of_error(client, local, name):
    with pytest.raises(openai.NotFoundError, match="no submission 'gpt-4'"):
        client.chat.completions.create(model="gpt-4", messages=MESSAGES)
    with pytest.raises(openai.UnprocessableEntityError, match="tool_choice: is not supported"):
        client.chat.completions.create(model=name, messages=MESSAGES, tool_choice="required")
    stranger = client.with_options(api_key=local.json("keys", "create", "eve")["key"])
    with pytest.raises(openai.PermissionDeniedError):
        stranger.chat.completions.create(model=name, messages=MESSAGES)


def test_chaiverse_reads_a_submission_and_chats(chaiverse, name):
    assert chaiverse("GET", "/models/") == {name: "deployed"}
    info = chaiverse("GET", f"/models/{name}")
    assert {
        "developer_uid",
        "model_repo",
        "reward_repo",
        "formatter",
        "safety_score",
    } <= info.keys()
    for line in info["logs"]:
        assert (line["timestamp"][-6:], type(line["level"]), type(line["entry"])) == (
            "+00:00",
            str,
            str,
        )
    reply = chaiverse("POST", f"/models/{name}/chat", CHAT)
    assert reply["model_input"] == "Kind.\nA scene.\nMar_en: Hi.\nYou: Hello!\nMar_en:"
    assert (type(reply["model_output"]), reply["reward_input"], reply["model_name"]) == (
        str,
        None,
        "Tiny",
    )


def test_chaiverse_reads_feedback_by_splitting_its_ids(chaiverse, name):
    for user, up in (("user_1", False), ("user_1", True), ("user_2", False)):
        totals = chaiverse("POST", f"/feedback/{name}", CHAT | {"thumbs_up": up, "user_id": user})
    read = chaiverse("GET", f"/feedback/{name}")
    assert totals == {"thumbs_up": 1, "thumbs_down": 1} == {k: read[k] for k in totals}
    assert len({key.split("_")[3] for key in read["feedback"]}) == 2
    for key, entry in read["feedback"].items():
        empty, word, bot, _, start, given = key.split("_")
        assert (empty, word, int(start) // 1000, key) == (
            "",
            "bot",
            int(given),
            f"{entry['conversation_id']}_{given}",
        )
        assert (entry["public"], entry["text"], entry["model_name"]) == (True, None, name)
        character, user = sorted(entry["messages"], key=lambda message: message["sent_date"])
        assert (character["sender"], character["deleted"]) == (
            {"name": "Mar_en", "uid": f"_bot_{bot}"},
            False,
        )
        assert (user["content"], "_bot" in user["sender"]["uid"]) == ("Hello!", False)
    assert len(chaiverse("GET", f"/feedback/{name}", limit=1)["feedback"]) == 1
    assert chaiverse("GET", "/feedback/nobody_v1") == {
        "thumbs_up": 0,
        "thumbs_down": 0,
        "feedback": {},
    }


def test_chaiverse_reads_the_leaderboards_and_the_first_needs_no_key(local, chaiverse, key, name):
    [competition] = httpx.get(f"{local.url}/competitions").json()
    assert competition["type"] == "default"
    row = httpx.get(f"{local.url}/leaderboard").json()[name]
    assert (type(row["thumbs_up"]), type(row["thumbs_down"]), row["is_custom_reward"]) == (
        int,
        int,
        False,
    )
    assert (row["timestamp"][-6:], row["reward_repo"], row["elo_rating"]) == ("+00:00", None, None)
    assert row["model_num_parameters"] > 0
    for bound, expected in (("start_date", True), ("end_date", False)):
        day = {bound: datetime.fromisoformat(row["timestamp"]).replace(year=2020).isoformat()}
        rows = httpx.get(f"{local.url}/leaderboard", params=day, headers={"developer_key": key})
        assert (name in rows.json()) == expected

    latest = chaiverse("GET", "/latest_leaderboard", realtime="True")
    assert chaiverse("GET", "/leaderboards") == [latest]
    [row] = [each for each in latest["leaderboard_rows"] if each["submission_id"] == name]
    assert (row["submission_type"], row["max_input_tokens"], row["developer_uid"]) == (
        "basic",
        256,
        "client",
    )
    assert row["propriety_score"] == row["safety_score"] == row["family_friendly_score"]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("submit_routed_blend", {"router": "r", "tagged_submissions": []}, "not supported"),
        ("submit_function", {"function": "print(1)"}, "no uploaded code"),
        (
            "submit",
            {"model_repo": "a/b", "generation_params": {"typical_p": 0.9}},
            "not supported",
        ),
    ],
)
def test_chaiverse_is_told_what_paddock_does_not_do(chaiverse, path, body, words):
    response = chaiverse.http.post(f"/models/{path}", json=body)
    assert (response.status_code, words in response.json()["error"]["message"]) == (422, True)


def test_chaiverse_submits_blends_and_acts_by_get(local, chaiverse, client, name):
    members = [name, chaiverse("POST", f"/models/{name}/resubmit")["submission_id"]]
    local.decided(members[1])
    early = chaiverse("POST", "/models/submit_blend", members)
    later = chaiverse(
        "POST", "/models/submit_blend", {"submissions": members, "model_name": "Both"}
    )
    assert early["submissions"] == later["submissions"] == members
    for record in (early, later):
        assert (
            chaiverse("GET", f"/models/{record['submission_id']}/teardown")["status"] == "torndown"
        )
    ranked = chaiverse(
        "POST", "/models/submit_reward_blend", {"submissions": members, "num_samples": 2}
    )
    local.decided(ranked["submission_id"])
    answer = client.chat.completions.create(
        model=ranked["submission_id"], messages=MESSAGES, max_tokens=3
    )
    assert answer.usage.completion_tokens <= 3

    actions = {
        "evaluate": "deployed",
        "deactivate": "inactive",
        "redeploy": "pending",
        "teardown": "torndown",
    }
    assert {a: chaiverse("GET", f"/models/{name}/{a}")["status"] for a in actions} == actions
