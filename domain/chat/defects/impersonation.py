"""Replies that go on to write the user's turn, or put words in the user's mouth."""

import re
from functools import lru_cache

from domain.chat.conversation import Conversation
from domain.chat.defects.text import word_set, words

_ROLES = r"you|user(?: ?\d)?|human|\{\{?user(?:_name)?\}\}?|<user>"
_USER_HEADER = re.compile(
    r"""<\|im_start\|>\s*user | <\|start_header_id\|>\s*user | <start_of_turn>\s*user
    | <[|\uff5c](?:user|human|prompter|user_token)[|\uff5c]> | <\|start\|>user | \[INST\]
    | \#\#\#\ ?(?:human|user|instruction|input)[ ]*(?::|$)
    | ^[ ]*(?:\[(?:user|human)\]|<(?:user|human)>|(?:user|human)$)""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_FIRST_PERSON_LABEL = re.compile(r"\b(?:me|i): ", re.IGNORECASE)
# After one of these, a name and a colon are part of the sentence: "a question for You: why?"
_LEAD_INS = word_set("a an the each per for to from with of about dear thank tell told ask asked")
_SPEECH = (
    r"(?:say|repl(?:y|ie)|answer|respond|ask|whisper|murmur|mutter|mumble|shout|exclaim|stammer"
    r"|add|admit|insist|retort)"
)
_PAST_SPEECH = r"(?:said|replied|answered|responded|asked|whispered|murmured|muttered|exclaimed)"


def speaks_for_user(conversation: Conversation, text: str) -> bool:
    label, narration = _patterns(_user_names(conversation))
    if _USER_HEADER.search(text) or narration.search(text):
        return True
    not_the_user = {conversation.bot_name.lower()}
    if _FIRST_PERSON_LABEL.search(text):  # It lists who gets what: "Me: the oil. You: the wick."
        not_the_user.add("you")
    labels = (each for each in label.finditer(text) if each["name"].lower() not in not_the_user)
    return any(map(_starts_a_turn, labels))


def _user_names(conversation: Conversation) -> frozenset[str]:
    senders = {each.sender for each in conversation.chat_history if conversation.is_users(each)}
    names = {name.strip() for name in (conversation.user_name, *senders)}
    return frozenset(names - {"", conversation.bot_name})


@lru_cache(maxsize=64)
def _patterns(names: frozenset[str]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """The user's name as a speaker label, and as the subject of reported speech."""
    user = "|".join([_ROLES, *map(re.escape, sorted(names))])
    label = rf"(?<![\w'/-])(?P<name>{user})[*_\]]{{0,2}} ?[:\uff1a](?!-?[()/DP3](?!\w| \w))"
    # Without quotation marks or a colon, "you say" is just conversation.
    before_speech = (
        rf"""(?:^|[.!?*"] |\*)(?:then )?(?:{user}) (?:[\w' ,]{{1,60}} and )?(?:\w+ly )?"""
        rf"""(?:{_SPEECH}s?(?: \w+ly| back)?(?:[,:]\*? ?"|: \w|\* ?")"""
        rf"""|(?<!you ){_PAST_SPEECH}(?: \w+ly)?[,:] ?")"""
    )
    after_speech = (
        rf"""\S" \*?(?:{user}) (?:\w+ly )?(?:{_SPEECH}s?|{_PAST_SPEECH})(?: \w+ly)?(?:[.,*]|$)"""
    )
    flags = re.IGNORECASE | re.MULTILINE
    return re.compile(label, flags), re.compile(f"{before_speech}|{after_speech}", flags)


def _starts_a_turn(label: re.Match[str]) -> bool:
    name = label["name"]
    before = label.string[max(0, label.start() - 40) : label.start()].rstrip(" *_[")
    if not before[-1:].isalnum():
        return not before.endswith(",")  # "Listen, Ann: we must go."
    # People leave out the full stop, so a turn may start in the middle of a line.
    looks_like_a_label = not name.islower() or name in ("user", "human") or name[0] in "{<"
    return looks_like_a_label and words(before)[-1] not in _LEAD_INS
