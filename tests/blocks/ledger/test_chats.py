"""The console's chats in the ledger."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from blocks.ledger.sql.database import now
from domain.arena.console_chat import CHAT_LIFETIME, Chat, RefusedForm
from domain.chat.conversation import Conversation
from domain.errors import NotFound
from tests.support.ledger import open_ledger, submit

REFUSAL = RefusedForm(status=422, field="name", message="No.", values={"name": "\0"})


def start(ledger, name, owner="ann", **fields):
    return ledger.chats.start(Chat(id=name, conversation=Conversation(), **fields), owner)


def say(ledger, name, message, turn=0):
    return ledger.chats.change(name, lambda chat: chat.with_message(message, turn, None))


def test_of_many_senders_and_claimants_only_one_wins_each_turn(ledger):
    def click(_):
        start(ledger, "c")
        return ledger.chats.claim(say(ledger, "c", "Hi"), 600)

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(click, range(6))) == 1
    first = ledger.chats.get("c", "ann")
    assert [each.message for each in first.conversation.chat_history] == ["Hi"]

    second = ledger.chats.change("c", Chat.asked_again)
    assert not ledger.chats.renew(first, 600)
    assert ledger.chats.claim(second, 0)
    assert ledger.chats.claim(second, 600)  # The earlier claim has lapsed, as after a crash.
    assert not ledger.chats.claim(second, 600)


def test_chats_are_listed_by_owner_and_place_and_can_be_handed_over(ledger):
    submission = submit(ledger).id
    for name in "abc":
        start(ledger, name, "visitor")
    start(ledger, "d", submission_id=submission)
    say(ledger, "a", "Hi")
    ledger.chats.delete("b", "visitor")
    ledger.chats.delete("c", "eve")
    refusal = ledger.chats.save_refusal(REFUSAL, "visitor")
    assert ledger.chats.refusal(refusal, "ann") is None

    ledger.chats.hand_over("visitor", "ann")
    listed = ledger.chats.of("ann", None)
    assert [(each.id, each.preview) for each in listed] == [("a", "Hi"), ("c", "")]
    assert [each.id for each in ledger.chats.of("ann", submission)] == ["d"]
    assert ledger.chats.refusal(refusal, "ann") == REFUSAL
    with pytest.raises(NotFound):
        ledger.chats.get("a", "visitor")


def test_a_chat_expires_after_its_last_change(ledger, monkeypatch):
    with monkeypatch.context() as past:
        past.setattr("blocks.ledger.chats.now", lambda: now() - CHAT_LIFETIME - timedelta(hours=1))
        start(ledger, "left")
        start(ledger, "resumed")
        old = ledger.chats.save_refusal(REFUSAL, "ann")
    say(ledger, "resumed", "Hi")
    new = ledger.chats.save_refusal(REFUSAL, "ann")
    assert ledger.chats.remove_expired() == 1
    assert [each.id for each in ledger.chats.of("ann", None)] == ["resumed"]
    assert [ledger.chats.refusal(each, "ann") for each in (old, new)] == [None, REFUSAL]


def test_a_copy_of_the_ledger_has_the_chats(ledger, tmp_path):
    chat = start(ledger, "c", draft="Hi")
    restored = open_ledger(f"sqlite:///{tmp_path}/restored.db")
    restored.copy_from(ledger, {})
    assert restored.chats.get("c", "ann") == chat
