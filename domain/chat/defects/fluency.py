"""The defects that a language model finds: word salad, and a sentence that stops halfway."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from domain.chat.conversation import Conversation
from domain.chat.defects.text import prose

MIN_WORDS = 4
# Thresholds, all in log-odds.
MAX_MEAN_SALAD = 0.45
SHRINKAGE_TOKENS = 4  # A short text needs stronger evidence for each token.
MAX_SALAD_RUN = 24
MAX_UNFINISHED = 3.5
MAX_UNFINISHED_IF_PUNCTUATING = 1.5

_ENDS_IN_A_WORD = re.compile(r"""\s[*"($]?[\w'-]*[^\W_]\Z""")  # not in a hashtag, link or emoticon


class Fluency(NamedTuple):
    """Log-odds, from the model."""

    salad: Sequence[float]  # for each token: that it is part of word salad
    unfinished: float  # that the sentence goes on after the last token


def is_incoherent(text: str, fluency: Fluency) -> bool:
    """Whether the whole text is word salad, or a long run of it is."""
    if len(text.split()) < MIN_WORDS:
        return False
    mean = sum(fluency.salad) / (len(fluency.salad) + SHRINKAGE_TOKENS)
    runs = accumulate(fluency.salad, lambda run, token: max(0, run) + token, initial=0.0)
    return mean > MAX_MEAN_SALAD or max(runs) > MAX_SALAD_RUN


def stops_halfway(conversation: Conversation, text: str, fluency: Fluency) -> bool:
    """A missing full stop counts for more if the speaker has never left one out before."""
    if len(text.split()) < MIN_WORDS - 1 or not _ENDS_IN_A_WORD.search(text[-50:]):
        return False
    if _always_punctuates(conversation) and not text[0].islower():
        return fluency.unfinished > MAX_UNFINISHED_IF_PUNCTUATING
    return fluency.unfinished > MAX_UNFINISHED


def _always_punctuates(conversation: Conversation) -> bool:
    history = conversation.chat_history
    own = [prose(each.message) for each in history if conversation.role_of(each) == "assistant"]
    return bool(own) and all(message.endswith(tuple('.!?\u2026*"')) for message in own)
