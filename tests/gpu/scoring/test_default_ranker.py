"""The default ranker, with its real encoder."""

import random

import pytest

from domain.chat.conversation import Conversation, ReplicaRequest
from domain.chat.formatter import Formatter
from domain.chat.prompt import render
from domain.evaluation.default_ranker import ENCODER, packaged_weights
from domain.evaluation.preferences import Pair
from gpu.scoring.default_ranker import DefaultRanker
from gpu.scoring.reward_training import default_rewards

QUESTION = "I'm going to Rome next week. What should I see first?"
CHAT = Conversation().followed_by("Bot", "Hello! Any plans?").followed_by("user", QUESTION)
GOOD = "Start at the Colosseum, early, before the crowds arrive. Then walk to the Forum."
OFF_TOPIC = (
    "My printer has been jamming since Tuesday, and the repair shop wants eighty dollars just to "
    "look at it, so I ordered another."
)
STORY = (
    '*She unfolds a worn map of Rome and spreads it across the table.* "Go to the Pantheon first," '
    "she says, tapping a small circle of ink. The rain falls straight through the hole in its "
    "dome, and nobody has ever thought of closing it. From there you can walk to the river in ten "
    "minutes, if you do not stop for coffee, which you will. *She smiles at some memory of her "
    'own.* "Cross the bridge at sunset, when the stone turns gold, and find a table in Trastevere. '
    'Order whatever the waiter is eating. Leave the Vatican for a day when your feet have rested."'
)


@pytest.fixture(scope="module")
def ranker(real):
    return DefaultRanker(real(ENCODER))


def shuffled(text):
    words = text.split()
    return " ".join(random.Random(0).sample(words, len(words)))


def test_the_weights_are_small():
    assert packaged_weights().stat().st_size < 5e6


@pytest.mark.parametrize("good", [GOOD, STORY])
@pytest.mark.parametrize("worse", [OFF_TOPIC, "I don't know.", "That is nice. I like it."])
def test_a_relevant_reply_beats_an_off_topic_or_generic_one(ranker, good, worse):
    high, low = ranker.rewards_for(CHAT, [good, worse])
    assert high > low


def test_broken_replies_come_after_even_a_poor_one(ranker):
    tokens = "Rome carbonizedFig wardrobe subsidiesaton Pension gravelly ophthal treatyivist yeast."
    salads = [shuffled(GOOD), shuffled(STORY), tokens]
    broken = [*salads, "See Rome first. " * 6, QUESTION, "", " \u200b"]
    poor = ranker.rewards_for(CHAT, ["I don't know.", OFF_TOPIC])
    assert max(ranker.rewards_for(CHAT, broken)) < min(poor)


def test_a_reward_does_not_depend_on_the_other_replies(ranker):
    texts = [GOOD, STORY, "Yes.", GOOD + " Enjoy!"]
    alone = [ranker.rewards_for(CHAT, [text])[0] for text in texts]
    assert ranker.rewards_for(CHAT, texts) == pytest.approx(alone, abs=1e-3)


def test_case_and_spacing_do_not_count(ranker):
    texts = ["Don\u2019t miss the Forum, it's lovely.", "do n't miss the forum , it 's lovely ."]
    written, tokenised = ranker.rewards_for(CHAT, texts)
    assert written == pytest.approx(tokenised)


def test_only_the_end_of_a_long_history_is_read(ranker):
    def after(opening):
        history = [{"sender": "user", "message": opening * 500}] + [*CHAT.chat_history] * 20
        return ranker.rewards_for(Conversation(chat_history=history), [GOOD])

    assert after("Tell me about bees. ") == after("My printer is broken. ")


def test_a_greeting_needs_no_history(ranker):
    greeting = "Welcome to the inn! Come in and warm yourself by the fire."
    high, low = ranker.rewards_for(Conversation(), [greeting, shuffled(greeting)])
    assert high > low


def test_a_continuation_is_scored_with_its_start(ranker):
    started = CHAT.followed_by("Bot", GOOD[:12]).model_copy(update={"continue_final_message": True})
    _, rewards = ranker.score(ReplicaRequest(conversation=started), [GOOD[12:]])
    assert rewards == ranker.rewards_for(CHAT, [GOOD])


def test_a_prompt_is_scored_as_the_conversation_that_it_shows(ranker, real):
    prompt = render(Formatter(), CHAT)
    expected = pytest.approx(ranker.rewards_for(CHAT, [GOOD]), abs=0.05)
    raw = ReplicaRequest(conversation=Conversation(), raw_prompt=prompt)
    assert ranker.score(raw, [GOOD])[1] == expected
    baseline = default_rewards(real(ENCODER), [Pair.of(prompt, GOOD, "No.")], lambda _: None)
    assert [baseline[prompt, GOOD]] == expected
