from domain.chat.conversation import Conversation
from domain.evaluation.judging import MAX_TURNS
from domain.evaluation.simulated_user import roles_swapped, scripted_message, with_reply

CHAT = Conversation(bot_name="Maren", memory="A secret.").followed_by("user", "Hi")


def test_the_script_never_repeats_itself():
    assert len({scripted_message(5, turn) for turn in range(1, MAX_TURNS)}) == MAX_TURNS - 1


def test_a_continuation_joins_the_message_that_it_continues():
    unfinished = with_reply(CHAT, "It was").model_copy(update={"continue_final_message": True})
    assert with_reply(unfinished, " dark.") == with_reply(CHAT, "It was dark.")


def test_a_model_that_plays_the_user_speaks_as_the_user_and_sees_no_persona():
    swapped = roles_swapped(with_reply(CHAT, "Come in."))
    assert [swapped.role_of(each) for each in swapped.chat_history] == ["assistant", "user"]
    assert swapped.speakers() == ["User", "Maren"]
    assert "secret" not in swapped.model_dump_json()
