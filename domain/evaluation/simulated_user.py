"""The user who carries a conversation on for more turns: a script, or a model in that role."""

from domain.chat.conversation import Conversation, Message

# They fit any chat, and ask for something new, so a model that has run out of things to say shows.
FOLLOW_UPS = (
    "Go on. What happens next?",
    "Why do you say that?",
    "How do you feel about all this?",
    "Tell me something about it that I don't know yet.",
    "I'm not sure that I agree.",
    "What would you do in my place?",
    "Has anything like this happened to you before?",
    "Hmm. Can you give me an example?",
    "That surprises me.",
    "What do you want to do now?",
    "Is there anything that you want to ask me?",
    "Wait, what were we talking about at the start?",
    "What worries you most?",
    "Let's try something else. Any ideas?",
    "And after that?",
    "Who else knows about this?",
    "I could use some advice.",
    "What is the best thing that could come of it?",
    "Describe what you see around us.",
)


def scripted_message(seed: int, turn: int) -> str:
    """The same for every contestant, and never repeated within a conversation."""
    return FOLLOW_UPS[(seed + turn) % len(FOLLOW_UPS)]


def with_reply(chat: Conversation, reply: str) -> Conversation:
    if not chat.continue_final_message:
        return chat.followed_by(chat.bot_name, reply)
    *earlier, last = chat.chat_history
    whole = last.model_copy(update={"message": last.message + reply})
    changes = {"chat_history": (*earlier, whole), "continue_final_message": False}
    return chat.model_copy(update=changes)


def roles_swapped(chat: Conversation) -> Conversation:
    """The chat for a model that plays the user. Like a user, it sees no persona or instruction."""
    name = "User" if chat.user_name == "You" else chat.user_name
    history = [
        Message(sender=name, message=each.message, role="assistant")
        if chat.is_users(each)
        else Message(sender="user", message=each.message)
        for each in chat.chat_history
        if chat.role_of(each) != "system"
    ]
    return Conversation(
        memory=f"{name} is a person who chats with {chat.bot_name}, in short, casual messages.",
        chat_history=tuple(history),
        bot_name=name,
        user_name=chat.bot_name,
    )
