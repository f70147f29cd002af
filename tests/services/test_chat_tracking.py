"""Which replies count as kept and discarded, for the histories that chat clients send."""

from datetime import timedelta
from types import SimpleNamespace

import pytest

from blocks.ledger.sql.database import now
from blocks.settings import Settings
from domain.arena.keeps.similarity import similarity
from domain.arena.sources import Source
from domain.chat.turns import Turn
from services.arena.chat.keep_rates import publish_keep_rates
from tests.support.tracked_chat import TrackedChat

LAMP = "The lamp is lit, and it will burn until the boats are in. Come up and"
OIL = "We ran out of oil on Tuesday, so you will have to hold a candle."
FOG = "Who can tell in this fog? I have not seen the top of the tower all day."
TEA = "Sit down, then. The kettle has only just boiled, and there is bread."
GULL = "A gull flew off with my keys this morning, so nobody is going anywhere."


def system(text):
    return Turn("system", text)


def user(text):
    return Turn("user", text)


def bot(text):
    return Turn("assistant", text)


OPENING = [system("Maren keeps a lighthouse."), bot("Mind the step."), user("Is the lamp lit?")]


@pytest.fixture
def chat(ledger):
    return TrackedChat(ledger)


def kept(text, position=1):
    return text, position, True


def discarded(text, position=1):
    return text, position, False


def test_going_back_to_an_earlier_swipe_keeps_it_and_discards_both_others(chat):
    for text in (LAMP, OIL, FOG):
        chat.send(OPENING, text)
    assert chat.outcomes() == []
    for _ in range(2):  # The first attempt fails, and is retried.
        chat.send([*OPENING, bot(OIL), user("A candle?")])
    assert chat.outcomes() == [discarded(LAMP), kept(OIL, 2), discarded(FOG, 3)]
    pairs = [(pair.chosen.strip(), pair.rejected.strip(), pair.label) for pair in chat.pairs()]
    assert pairs == [(OIL, LAMP, "kept"), (OIL, FOG, "kept")]
    assert chat.pairs()[0].prompt.endswith("You: Is the lamp lit?\nBot:")


@pytest.mark.parametrize(
    ("quoted", "edited"),
    [
        (f"  {LAMP}\n", False),
        (LAMP.removesuffix(" Come up and"), True),  # "Trim incomplete sentences"
        (f"Maren: {LAMP}", False),  # names in the content
        (f"{LAMP} see for yourself. {GULL} {TEA}", True),  # continued
        (LAMP.replace("boats", "fishermen"), True),
    ],
)
def test_a_changed_reply_is_recognised_and_exported_as_its_model_wrote_it(chat, quoted, edited):
    chat.send(OPENING, LAMP)
    chat.send(OPENING, OIL)
    chat.send([*OPENING, bot(quoted), user("Good.")])
    [pair] = chat.pairs()
    assert (pair.chosen.strip(), pair.chosen_edited) == (LAMP, edited)


@pytest.mark.parametrize(
    ("original", "quoted", "is_same"),
    [
        (
            "灯台の明かりはついています。船が戻るまで消しません。",
            "灯台の明かりはついています。",
            True,
        ),
        ("🙂", "🙂", True),
        ("Yes.", "No.", False),
        ("Come up", LAMP, False),
        (LAMP, OIL, False),
        ("", LAMP, False),
    ],
)
def test_similarity(original, quoted, is_same):
    assert bool(similarity(original, quoted)) == is_same


def test_a_rewritten_reply_decides_nothing_and_the_conversation_stays_one(chat):
    chat.send(OPENING, LAMP)
    second = [*OPENING, bot(LAMP), user("Good.")]
    chat.send(second, OIL)
    chat.send(second, FOG)
    third = [*second, bot(GULL), user("Keys?")]
    chat.send(third, TEA)
    chat.send([*third, bot(TEA), user("Thanks.")])
    assert (chat.outcomes(), chat.conversations()) == ([kept(TEA), kept(LAMP)], 1)


def test_trimming_and_changing_system_messages_do_not_hide_a_swipe(chat):
    chat.send(OPENING, LAMP)
    note = system("Keep it short.")
    chat.send([*OPENING, bot(LAMP), user("Good."), note], OIL)
    chat.send([system("It is 9:15."), bot(LAMP), system("Lore."), user("Good."), note], FOG)
    chat.send([system("It is 9:16."), bot(FOG), user("Fog?"), note])
    assert chat.outcomes() == [kept(LAMP), discarded(OIL), kept(FOG, 2)]
    assert chat.conversations() == 1


def test_editing_ones_own_message_is_no_swipe(chat):
    chat.send(OPENING, LAMP)
    changed = [*OPENING[:-1], user("Is there any oil?")]
    chat.send(changed, OIL)
    chat.send([*changed, bot(OIL), user("Oh.")])
    assert chat.outcomes() == [kept(OIL)]


def test_a_reply_is_recognised_though_the_client_had_added_to_the_message_before_it(chat):
    for text in (LAMP, OIL):
        chat.send([user("<context>Oil deliveries</context> Is the lamp lit?")], text)
    chat.send([user("Is the lamp lit?"), bot(OIL), user("Oh.")])
    assert chat.outcomes() == [discarded(LAMP), kept(OIL, 2)]


@pytest.mark.parametrize(
    ("reply", "quoted"),
    [("Yes.", "Yes."), ("Yes.", "Maren: Yes."), (LAMP, LAMP.removesuffix(" and"))],
)
def test_instructions_that_are_merged_into_the_last_message_hide_no_reply(chat, reply, quoted):
    def send(history, message, *texts):
        chat.send([*history, user(f"{message}\n\n[Stay in character.]")], *texts)

    send(OPENING[:-1], "Is the lamp lit?", OIL)
    send(OPENING[:-1], "Is the lamp lit?", reply)
    send([*OPENING, bot(quoted)], "Good.")
    assert chat.outcomes() == sorted([discarded(OIL), kept(reply, 2)])


def test_a_named_chats_first_message_is_swiped_whatever_its_system_prompt(chat):
    chat.send([system("It is 9:15."), user("Hello!")], LAMP, chat_id="c")
    chat.send([system("It is 9:16."), user("Hello!")], OIL, chat_id="c")
    chat.send([user("Hello!"), bot(OIL), user("Oh.")], chat_id="c")
    assert chat.outcomes() == [discarded(LAMP), kept(OIL, 2)]


def test_a_short_reply_needs_its_context(chat):
    chat.send(OPENING, "Yes.")
    chat.send([user("Another chat."), bot("Yes."), user("Good.")])
    assert chat.outcomes() == []


@pytest.mark.parametrize(
    "own", [system("Summarize the chat."), user("Be brief.\n\n[Continue your last message now.]")]
)
def test_requests_of_the_clients_own_are_neither_swipes_nor_choices(chat, own):
    chat.send([*OPENING, system("Pause, and plan the next scene.")], GULL)
    chat.send(OPENING, LAMP)
    chat.send([*OPENING, bot(LAMP), own], TEA)
    assert (chat.author, chat.outcomes()) == (LAMP, [])
    chat.send(OPENING, OIL)
    chat.send([*OPENING, bot(OIL), user("Oh.")])
    assert chat.outcomes() == [discarded(LAMP), kept(OIL, 2)]


def test_a_presets_prefill_does_not_hide_a_swipe(chat):
    for text in (LAMP, OIL):
        chat.send([*OPENING, bot("Here is my reply:")], text)
    chat.send([*OPENING, bot(OIL), user("Oh."), bot("Here is my reply:")])
    assert chat.outcomes() == [discarded(LAMP), kept(OIL, 2)]


@pytest.mark.parametrize(
    ("history", "chatter"),
    [
        (OPENING, {"user_id": "bo"}),
        (OPENING, {"address": "another"}),
        (OPENING, {"chat_id": "another"}),
        ([system("Maren keeps a lighthouse, and talks to Bo."), *OPENING[1:]], {}),
    ],
)
def test_another_user_of_the_key_who_starts_alike_is_not_swiping(chat, history, chatter):
    chat.send(OPENING, LAMP)
    chat.send(history, OIL, **chatter)
    chat.send([*history, bot(OIL), user("Oh.")], **chatter)
    assert chat.outcomes() == [kept(OIL)]


def test_requests_that_overlap_in_time_are_not_swipes(chat):
    first = chat.begin(OPENING)
    chat.send(OPENING, OIL)
    chat.finish(first, LAMP)
    chat.send([*OPENING, bot(LAMP), user("Good.")])
    assert chat.outcomes() == [kept(LAMP)]


def test_the_same_opening_much_later_is_a_new_chat(chat, monkeypatch):
    monkeypatch.setattr("domain.arena.keeps.history.OPENING_WINDOW", timedelta(0))
    chat.send(OPENING, LAMP)
    chat.send(OPENING, OIL)
    chat.send([*OPENING, bot(OIL), user("Oh.")])
    assert chat.outcomes() == [kept(OIL)]


def test_users_who_cannot_be_told_apart_make_no_pair_once_both_go_on(chat):
    chat.send(OPENING, LAMP)
    chat.send(OPENING, OIL)
    chat.send([*OPENING, bot(LAMP), user("Good.")])
    chat.send([*OPENING, bot(OIL), user("Oh.")])
    assert (chat.outcomes(), chat.pairs()) == ([kept(LAMP), kept(OIL, 2)], [])


def test_chats_that_end_in_the_same_words_are_told_apart_by_what_came_before(chat):
    ending = [bot("Yes."), user("Go on.")]
    one = [user("Any ships?"), *ending]
    other = [user("Any news?"), *ending]
    chat.send(one, LAMP)
    chat.send(other, OIL)
    chat.send([*other, bot(OIL), user("Oh.")])
    assert chat.outcomes() == [kept(OIL)]


def test_asking_again_after_going_on_starts_another_turn(chat):
    chat.send(OPENING, LAMP)
    chat.send([*OPENING, bot(LAMP), user("Good.")])
    chat.send(OPENING, OIL)
    chat.send([*OPENING, bot(OIL), user("Oh.")])
    assert chat.outcomes() == [kept(LAMP), kept(OIL)]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (LAMP, [kept(LAMP), discarded(OIL, 2), discarded(FOG, 3)]),
        (FOG, [discarded(LAMP), discarded(OIL, 2), kept(FOG, 3)]),
        (TEA, [kept(TEA, 4), discarded(LAMP), discarded(OIL, 2), discarded(FOG, 3)]),
    ],
)
def test_a_choice_that_may_never_have_been_shown_is_not_discarded(chat, choice, expected):
    chat.send(OPENING, LAMP, OIL)
    chat.send(OPENING, FOG, TEA)
    chat.send([*OPENING, bot(choice), user("Oh.")])
    assert chat.outcomes() == expected


def test_stopped_and_identical_replies_count_but_make_no_pair(chat):
    chat.send(OPENING, "We ran out", stopped=True)
    chat.send(OPENING, LAMP)
    chat.send(OPENING, LAMP)
    chat.send([*OPENING, bot(LAMP), user("Good.")])
    assert chat.outcomes() == [discarded(LAMP, 2), kept(LAMP, 3), discarded("We ran out")]
    assert chat.pairs() == []


def test_a_voided_voters_replies_are_neither_rated_nor_exported(chat, ledger):
    context = SimpleNamespace(ledger=ledger, settings=Settings.model_construct())
    for user_id, replies in (("bo", (LAMP, OIL)), ("eve", (FOG, TEA))):
        chat.send(OPENING, *replies, user_id=user_id)
        chat.send([*OPENING, bot(replies[1]), user("Good.")], GULL, user_id=user_id)
    eve = Source("voter", ledger.arena.pseudonym("ada", "eve"))
    assert eve in [each.source for each in ledger.voters.report(False).most_active]
    assert ledger.voters.decide(eve, "voided", "root").votes == 1
    board = publish_keep_rates(context)
    assert ({row.submission_id for row in board.rows}, board.left_out) == ({LAMP, OIL}, 2)
    assert [pair.chosen_submission for pair in chat.pairs()] == [OIL]


def test_only_turns_that_nobody_went_on_from_expire(chat, ledger, monkeypatch):
    monkeypatch.setattr("blocks.ledger.arena.keeps._PAGE", 1)
    history = OPENING
    for texts in ((LAMP, OIL), (FOG, TEA), (GULL, LAMP)):
        chat.send(history, *texts)
        history = [*history, bot(texts[1]), user("Go on.")]
    assert ledger.keeps.remove_undecided(before=now() - timedelta(hours=1)) == 0
    assert ledger.keeps.remove_undecided(before=now()) == 1
    chat.send(history)
    assert [pair.chosen.strip() for pair in chat.pairs()] == [OIL, TEA]
