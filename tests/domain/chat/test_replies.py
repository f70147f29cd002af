import pytest

from domain.chat.conversation import Candidate, Conversation
from domain.chat.replies import cut_at_stop, pick_best, pick_without_defects, stopping_words


def test_stopping_words_take_the_names_and_are_never_empty():
    conversation = Conversation(user_name="Ann", bot_name="")
    assert stopping_words(["\n{user_name}:", "{bot_name}"], conversation) == ["\nAnn:"]


@pytest.mark.parametrize(
    ("text", "reply"),
    [("Hi You: so\n", "Hi "), ("Hi<|eot_id|>\n", "Hi"), ("\nHi", ""), ("Hi You", None)],
)
def test_a_reply_ends_before_the_earliest_stopping_word(text, reply):
    assert cut_at_stop(text, ["\n", "You:", "<|eot_id|>"]) == reply


def candidate(text, score, finish="stop"):
    return Candidate(text=text, score=score, tokens=5, finish=finish)


@pytest.mark.parametrize(
    ("winner", "loser"),
    [
        (candidate("Fine.", -1), candidate("Good.", -2)),
        (candidate("Fine.", -9), candidate("", -1)),
        (candidate("Fine.", -9), candidate("Well, I", -1, "length")),
        (candidate("Fine.", -9), candidate("how are you", -1)),
        (candidate("Fine.", -9), candidate("I am so glad " * 3, -1)),
        (candidate("Well, I", -9, "length"), candidate("", -1)),
    ],
)
def test_the_likeliest_reply_wins_unless_it_is_empty_cut_off_or_repeated(winner, loser):
    conversation = Conversation().followed_by("Bot", "How are you?")
    assert pick_best([loser, winner], conversation) == winner


@pytest.mark.parametrize(
    ("winner", "loser"),
    [
        (candidate("Fine.", 2), candidate("Good.", 1)),
        (candidate("Fine.", 1), candidate("Well, I went", 2, "length")),
        (candidate("Well, I went", 1, "length"), candidate("I am so glad " * 3, 2)),
        (candidate("Fine.", 1), candidate("Fine.\nYou: Good to hear.", 2)),
        (candidate("I am so glad " * 3, 1), candidate("...", 2)),
        (candidate("I'm sorry, but I can't assist with that.", 2), candidate("Sure.", 1)),
    ],
)
def test_the_highest_reward_wins_unless_it_is_more_defective(winner, loser):
    conversation = Conversation().followed_by("user", "How are you?")
    assert pick_without_defects([loser, winner], conversation) == winner
