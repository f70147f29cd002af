from domain.chat.conversation import Conversation
from domain.chat.endpoint_messages import message_lists


def lists(**fields):
    found = message_lists(Conversation.parse(fields))
    return [[(message.role, message.content) for message in each] for each in found]


def test_every_part_of_a_conversation_is_sent_and_kept_in_the_fallbacks():
    whole, alternating, without_system = lists(
        memory="A bard.",
        prompt="An inn.",
        bot_name="Ann",
        lorebook={"entries": [{"keys": ["ale"], "content": "Ale is cheap."}]},
        chat_history=[
            {"sender": "Ann", "message": "Hi."},
            {"sender": "Bo", "message": "Ho."},
            {"sender": "user", "message": "An ale."},
        ],
        post_history_instructions="Be brief.",
    )
    system = "A bard.\nAle is cheap.\nAn inn."
    assert whole == [
        ("system", system),
        ("assistant", "Ann: Hi."),
        ("assistant", "Bo: Ho."),
        ("user", "An ale."),
        ("system", "Be brief."),
    ]
    turns = [("assistant", "Ann: Hi.\n\nBo: Ho."), ("user", "An ale.\n\nBe brief.")]
    assert alternating == [("system", system), ("user", "[Start the chat.]"), *turns]
    assert without_system == [("user", system), *turns]


def test_a_request_is_never_empty_and_is_not_repeated():
    assert lists() == [[("user", "[Start the chat.]")]]
