"""The arena and the playground, without a browser."""

from unittest.mock import AsyncMock

from blocks.ledger.sql.database import now
from domain.arena.battle import Battle
from domain.chat.conversation import Candidate, Conversation, Reply
from domain.submission.lifecycle import Status
from paddock.console import playground
from paddock.console.characters import CHARACTERS
from tests.support.console import ANN, MARKUP, browser, deployed, post
from tests.support.ledger import move, submit


def test_markup_is_escaped_in_chats(context, monkeypatch):
    ledger = context.ledger
    a = deployed(context, MARKUP)
    b = deployed(context, "Plain")
    chat = Conversation(bot_name=MARKUP, memory=MARKUP, prompt=MARKUP).followed_by("user", MARKUP)
    people = {"developer_uid": "ann", "voter": "v", "conversation_id": "c", "a": a, "b": b}
    ledger.arena.open(
        Battle(id="x", timestamp=now(), conversation=chat, reply_a=MARKUP, reply_b=MARKUP, **people)
    )
    candidates = [Candidate(text=MARKUP, score=1, tokens=1, finish="stop")]
    texts = dict.fromkeys(("model_output", "model_input", "reward_input"), MARKUP)
    reply = Reply(input_tokens=1, candidates=candidates, **texts)
    monkeypatch.setattr(playground, "chat_with", AsyncMock(return_value=reply))
    ann = browser(context, ANN)
    pages = [
        ann.get(f"/s/{a}/play"),
        ann.get("/arena/battles/x"),
        post(ann, "/arena/battles/x/vote", vote="a"),
        post(ann, "/arena/with", name=MARKUP, persona=MARKUP, greeting=MARKUP),
        post(ann, "/arena/with", name="user", persona=MARKUP),
        post(ann, f"/s/{a}/play", conversation=chat.model_dump_json(), message=MARKUP),
    ]
    for page in pages:
        assert "<blink" not in page.text, page.url
        assert "&lt;blink" in page.text, page.url


def test_an_empty_arena_says_what_it_needs(context):
    ann = browser(context, ANN)
    assert "needs two models" in ann.get("/arena").text
    assert "needs two deployed" in post(ann, "/arena/battles", conversation="{}", message="Hi").text


def test_the_playground_and_a_decided_battle_say_what_was_truncated(context, monkeypatch):
    a, b = (submit(context.ledger, ANN) for _ in range(2))
    lost = {"messages": 12}
    chat = Conversation().followed_by("user", "Hi")
    people = {"developer_uid": "ann", "voter": "v", "conversation_id": "c", "a": a.id, "b": b.id}
    replies = {"reply_a": "A", "reply_b": "B", "truncated_b": lost}
    context.ledger.arena.open(
        Battle(id="x", timestamp=now(), conversation=chat, **replies, **people)
    )
    ann = browser(context, ANN)
    assert "12 messages" not in ann.get("/arena/battles/x").text
    post(ann, "/arena/battles/x/vote", vote="a")
    assert ann.get("/arena/battles/x").text.count("It did not see 12 messages") == 1

    move(context.ledger, a, Status.DEPLOYED)
    candidates = [Candidate(text="A", score=1, tokens=1, finish="stop")]
    texts = dict.fromkeys(("model_output", "model_input", "reward_input"), "A")
    reply = Reply(input_tokens=1, candidates=candidates, truncated=lost, **texts)
    monkeypatch.setattr(playground, "chat_with", AsyncMock(return_value=reply))
    page = post(ann, f"/s/{a.id}/play", conversation=chat.model_dump_json(), message="Hi")
    assert "Left out to fit max_input_tokens: 12 messages." in page.text


def test_the_built_in_characters_have_distinct_names():
    assert len({each.opening.bot_name for each in CHARACTERS.values()}) == 12
