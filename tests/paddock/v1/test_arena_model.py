"""The model `arena`: OpenAI's client, used as SillyTavern uses it, against real replicas."""

import asyncio
import json
from dataclasses import replace

import openai
import pytest

from blocks.ledger.sql.schema.keeps import offers, turns
from domain.errors import ReplicaError
from services.arena.chat import choice
from services.evaluation import reward_models
from tests.paddock.v1.client_requests import SILLYTAVERN_CHAT
from tests.support.checkpoints import save_model
from tests.support.platform import until

SETTINGS = {"PADDOCK_ARENA_MODEL": "true", "PADDOCK_SLOTS": "2", "PADDOCK_REWARD_MIN_VOTES": "1"}
*PERSONA, GREETING, QUESTION = SILLYTAVERN_CHAT["messages"]
OPTIONS = SILLYTAVERN_CHAT | {"model": "arena", "max_tokens": 24, "extra_body": {"best_of": 1}}


@pytest.fixture(scope="module")
def local(in_process):
    with in_process(**SETTINGS) as running:
        yield running


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("other"), seed=7)


def deploy(platform, *models):
    names = [platform.submit(model, quantization="none", evaluations=[]) for model in models]
    assert {platform.settled(name)["status"] for name in names} == {"deployed"}
    return names


@pytest.fixture(scope="module")
def rivals(local, tiny, other):
    return deploy(local, tiny, other)


class Tavern:
    """A chat window. It sends the persona, and as many of the latest messages as fit."""

    def __init__(self, platform, key):
        self.client = openai.OpenAI(base_url=f"{platform.url}/v1", api_key=key, max_retries=0)
        self.messages = [GREETING, QUESTION]
        self.room = 100

    def request(self, **options):
        messages = [*PERSONA, *self.messages[-self.room :]]
        return self.client.chat.completions.create(**OPTIONS | {"messages": messages} | options)

    def swipe(self, **options):
        chunks = list(self.request(stream=True, **options))
        assert {chunk.model for chunk in chunks} == {"arena"}
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    def go_on(self, reply, message):
        self.messages += [{"role": "assistant", "content": reply}]
        self.messages += [{"role": "user", "content": message}]


@pytest.fixture
def tavern(local, rivals):
    """A new developer's, who owns no contestant, and with no replies stored."""
    with local.ledger._database.write() as db:
        db.execute(turns.delete())
    local.key = local.json("keys", "create", "ada")["key"]
    tavern = Tavern(local, local.key)
    with tavern.client:
        yield tavern


@pytest.fixture
def authors(monkeypatch):
    """Who really wrote each reply."""
    found = {}

    async def noting(context, submission, *args, answer=choice.answer_when_awake):
        reply = await answer(context, submission, *args)
        found[reply.model_output] = submission.id
        return reply

    monkeypatch.setattr(choice, "answer_when_awake", noting)
    return found


def stored(platform, *columns):
    query = offers.join(turns).select().order_by(turns.c.timestamp, offers.c.position)
    with platform.ledger._database.read() as db:
        rows = db.execute(query).mappings().all()
    return [tuple(row[name] for name in columns) for row in rows]


def test_swipes_an_edit_and_a_trimmed_history_leave_exactly_the_right_replies(
    local, tavern, authors, monkeypatch
):
    first = [tavern.swipe() for _ in range(3)]
    tavern.go_on(first[1], "And the bell?")

    second = [tavern.swipe(), tavern.request().choices[0].message.content]
    tavern.go_on(f"*She nods.* {second[1][:-5]}", "Any ships?")

    tavern.room = 4
    third = [tavern.swipe()]
    tavern.room = 2
    with pytest.raises(openai.UnprocessableEntityError):
        tavern.swipe(temperature=-1)
    third += [each.message.content for each in tavern.request(n=3).choices]
    tavern.go_on(third[2], "Good night.")
    last = tavern.swipe()

    expected = [
        *zip(first, (1, 2, 3), ("discarded", "kept", "discarded"), strict=True),
        *zip(second, (1, 2), ("discarded", "kept"), strict=True),
        *zip(third, (1, 2, 3, 4), ("discarded", "discarded", "kept", None), strict=True),
        (last, 1, None),
    ]
    assert stored(local, "text", "position", "outcome") == expected
    assert dict(stored(local, "text", "submission_id")) == authors
    assert [text for text, edited in stored(local, "text", "edited") if edited] == [second[1]]
    assert len(set(stored(local, "conversation_id"))) == 1
    assert stored(local, "conversation")[-1] == (None,)

    exported = local.cli("export", "--kept", PADDOCK_KEY=local.key).stdout.splitlines()
    pairs = [
        (row["chosen"].strip(), row["rejected"].strip(), row["label"])
        for row in map(json.loads, exported)
    ]
    sides = [(first, 1, 0), (first, 1, 2), (second, 1, 0), (third, 2, 0), (third, 2, 1)]
    assert pairs == [(turn[won], turn[lost], "kept") for turn, won, lost in sides]
    assert local.developer("eve").get("/kept_preferences").text == ""

    monkeypatch.setattr(reward_models, "require_enough", lambda *_: None)
    monkeypatch.setattr(reward_models.TrainingSubject, "start_if_queued", lambda _: None)
    version = local.json("train-reward", "--kept", "--no-wait")["version"]
    trained_on = local.ledger.rankers.pairs(version)
    assert [(pair.chosen, pair.rejected, "kept") for pair in trained_on] == pairs

    assert local.start_by_hand("leaderboard")["type"] == "COMPLETED"
    board = local.json("leaderboard", "--kept")
    assert [sum(row[key] for row in board["rows"]) for key in ("kept", "discarded")] == [3, 5]
    assert authors[first[1]] in local.cli("leaderboard", "--kept").stdout
    assert f'href="/s/{authors[first[1]]}"' in local.http.get("/kept").text
    assert local.json("leaderboard")["votes"] == 0


def test_both_contestants_are_drawn_and_neither_is_named(tavern, rivals, authors):
    assert [each.id for each in tavern.client.models.list()] == ["arena"]
    assert tavern.client.models.retrieve("arena").id == "arena"
    responses = [tavern.request(n=8, max_tokens=6, logit_bias={5: 100}) for _ in range(3)]
    assert set(authors.values()) == set(rivals)
    assert not any(name in each.to_json() for name in rivals for each in responses)
    assert "logit_bias and token bans were ignored" in responses[0].warnings[0]
    with pytest.raises(openai.UnprocessableEntityError, match="Chat Completion"):
        tavern.client.post("/completions", body={"model": "arena", "prompt": "M:"}, cast_to=str)


@pytest.mark.parametrize(
    "name",
    [
        lambda user: {"user": user},
        lambda user: {"extra_headers": {"X-OpenWebUI-User-Id": user}},
        lambda user: {"extra_headers": {"X-OpenWebUI-Chat-Id": user}},
    ],
)
def test_users_of_one_key_do_not_swipe_each_others_replies(local, tavern, name):
    tavern.swipe(**name("ada"))
    tavern.go_on(tavern.swipe(**name("bo")), "Good.")
    tavern.swipe(**name("bo"))
    assert stored(local, "outcome") == [(None,), ("kept",), (None,)]


def test_a_reply_is_continued_by_its_author(local, tavern, authors):
    reply = tavern.swipe()
    tavern.messages.append({"role": "assistant", "content": reply})
    tavern.request(n=8, max_tokens=4, extra_body={"continue_final_message": True})
    assert set(authors.values()) == {authors[reply]}
    assert stored(local, "text", "outcome") == [(reply, None)]


def test_another_contestant_stands_in_and_a_failure_is_no_swipe(local, tavern, rivals, monkeypatch):
    broken = set(rivals)

    async def failing(context, submission, *args, answer=choice.answer_when_awake):
        if submission.id in broken:
            raise ReplicaError(f"{submission.id} crashed.")
        return await answer(context, submission, *args)

    monkeypatch.setattr(choice, "answer_when_awake", failing)
    with pytest.raises(openai.InternalServerError, match="does not count as a swipe") as raised:
        tavern.swipe()
    assert not any(name in str(raised.value) for name in rivals)
    assert f"{rivals[0]} crashed." in local.log(rivals[0])
    broken.remove(rivals[1])
    tavern.request(n=4)
    assert stored(local, "submission_id", "position") == [(rivals[1], n) for n in (1, 2, 3, 4)]


def test_a_stopped_reply_counts_but_a_broken_one_does_not(local, tavern, monkeypatch):
    async def halting(context, submission, query, on_text, answer=choice.answer_when_awake):
        await answer(context, submission, replace(query, overrides={"max_output_tokens": 1}))
        on_text("The lamp is")
        if query.seed:
            raise ReplicaError("It crashed.")
        await asyncio.Event().wait()

    with monkeypatch.context() as patch:
        patch.setattr(choice, "answer_when_awake", halting)
        with pytest.raises(openai.APIError, match="failed to reply"):
            tavern.swipe(seed=1)
        with tavern.request(stream=True) as stream:
            assert next(text for chunk in stream if (text := chunk.choices[0].delta.content))
        until(lambda: stored(local, "text"))
    reply = tavern.swipe()
    tavern.go_on(reply, "Good.")
    tavern.swipe()
    expected = [("The lamp is", True, "discarded"), (reply, False, "kept")]
    assert stored(local, "text", "stopped", "outcome")[:2] == expected
