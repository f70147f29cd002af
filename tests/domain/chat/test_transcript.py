from domain.chat.conversation import Conversation
from domain.chat.formatter import Formatter
from domain.chat.prompt import render
from domain.chat.transcript import read_transcript


def turns(conversation):
    return [(conversation.role_of(each), each.message) for each in conversation.chat_history]


def test_the_default_format_is_read_back():
    chat = Conversation(memory="A pirate.", prompt="At sea.", bot_name="Red Anne")
    chat = chat.followed_by("Red Anne", "Ahoy.\nWho goes there?").followed_by("user", "Me: Tom.")
    read = read_transcript(render(Formatter(), chat))
    assert turns(read) == [("assistant", "Ahoy.\nWho goes there?"), ("user", "Me: Tom.")]
    assert read.bot_name == "Red Anne"
    assert "A pirate." in read.memory


def test_any_other_prompt_is_one_message():
    prompt = "Translate this.\nFrench: bonjour"
    assert turns(read_transcript(prompt)) == [("user", prompt)]
