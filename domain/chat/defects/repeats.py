"""Replies that repeat themselves, or an earlier turn."""

import re
from collections import Counter
from functools import lru_cache
from itertools import groupby
from unicodedata import east_asian_width

from domain.chat.conversation import Conversation
from domain.chat.defects.text import Words, ngrams, word_set, words

# How many times in a row a phrase of so many words makes a loop. Longer phrases need two.
LOOP_REPEATS = {1: 4, 2: 3, 3: 3}
MAX_LOOP_WORDS = 12  # Longer loops show as repeated n-grams.
EMPHATIC_REPEATS = 7
MIN_LOOP_LETTERS = 48
MAX_REPEATED_SHARE = 0.35  # of a reply's 5-grams
MAX_REFRAIN_SHARE = 0.6  # of a reply's words
MIN_ECHO_SHARE = 0.8  # of a reply's trigrams
MIN_ECHO_LETTERS = 24  # in a script without spaces
ECHO_TURNS = 100

# People do repeat these: "no no no no".
_EMPHATIC = word_set("ha he hee ho la na no oh ah ow go yes blah please very so knock tick tock")
# Both sides say these, in the same words.
_PLEASANTRIES = word_set(
    """hi hello hey there good great morning afternoon evening night day bye goodbye see talk soon
    later thanks thank you you're your welcome too so very much me nice to meet meeting it it's was
    a have take care ok okay yes yeah no sure problem sounds deal i will do how are am i'm well
    doing today and love know agree that that's is cool awesome what's name"""
)
_CHARACTER_LOOP = re.compile(r"(\S.{0,19}?)\1{3,}")
_LAYOUT = re.compile(r"[-=_*~#|:+\s\u2500-\u259f]+")  # rules, tables and boxes
_SENTENCE_END = re.compile(r"[.!?\n\u3002]+")
_QUOTED_LINE = re.compile(r"^>.*$", re.MULTILINE)


def is_repetitive(text: str) -> bool:
    said = words(text)
    return (
        _has_word_loop(said)
        or _has_character_loop(text)
        or _repeats_a_sentence(text)
        or _repeated_share(said) > MAX_REPEATED_SHARE
        or _refrain_share(said) > MAX_REFRAIN_SHARE
    )


def _has_word_loop(said: Words) -> bool:
    for size in range(1, min(MAX_LOOP_WORDS, len(said) // 2) + 1):
        start = 0
        for repeating, run in groupby(a == b for a, b in zip(said, said[size:], strict=False)):
            length = len(list(run))
            if repeating and _is_loop(said[start : start + size], length // size + 1):
                return True
            start += length
    return False


def _is_loop(phrase: Words, repeats: int) -> bool:
    if all(word in _EMPHATIC or word[-1].isdigit() for word in phrase):
        return repeats >= EMPHATIC_REPEATS
    return repeats >= LOOP_REPEATS.get(len(phrase), 2)


def _has_character_loop(text: str) -> bool:
    """Finds loops without spaces: in one word, in punctuation, or in Chinese."""
    loops = (found[0] for found in _CHARACTER_LOOP.finditer(text))
    return any(_length(loop) >= MIN_LOOP_LETTERS and not _LAYOUT.fullmatch(loop) for loop in loops)


def _length(text: str) -> int:
    """In letters of an alphabet: a Chinese character says as much as three."""
    return len(text) + 2 * sum(each.isalpha() and east_asian_width(each) == "W" for each in text)


def _repeats_a_sentence(text: str) -> bool:
    sentences = Counter(words(sentence) for sentence in _SENTENCE_END.split(text))
    return any(
        (count >= 2 and len(sentence) >= 7) or (count >= 3 and len(sentence) >= 3)
        for sentence, count in sentences.items()
    )


def _repeated_share(said: Words) -> float:
    phrases = ngrams(said, 5)
    return 1 - len(set(phrases)) / len(phrases) if phrases else 0


def _refrain_share(said: Words) -> float:
    """The share of words in phrases that come at least three times, with other words between."""
    phrases = ngrams(said, 4)
    counts = Counter(phrases)
    starts = (start for start, phrase in enumerate(phrases) if counts[phrase] >= 3)
    covered = {start + offset for start in starts for offset in range(4)}
    return len(covered) / max(1, len(said))


def is_echo(conversation: Conversation, text: str) -> bool:
    text = _QUOTED_LINE.sub("", text).strip() or text
    earlier = (each.message.strip() for each in conversation.chat_history[-ECHO_TURNS:])
    said = words(text)
    return any(_copies(text, said, turn) for turn in earlier)


def _copies(text: str, said: Words, turn: str) -> bool:
    polite = _PLEASANTRIES.issuperset(said)
    if text == turn:
        is_unspaced_sentence = len(said) < 3 and _length(text) >= MIN_ECHO_LETTERS
        return is_unspaced_sentence or len(said) >= (4 if polite else 3)
    if polite and len(said) < 8:
        return False
    turn_words, turn_trigrams = _indexed(turn)
    if said == turn_words:
        return len(said) >= 4
    trigrams = set(ngrams(said, 3))
    shared = len(trigrams & turn_trigrams)
    if shared == len(turn_trigrams):  # It holds the whole turn.
        return shared >= 7 or (shared >= 4 and len(trigrams) <= shared + 2)
    return shared >= 5 and shared >= MIN_ECHO_SHARE * len(trigrams)


@lru_cache(maxsize=4 * ECHO_TURNS)  # Every candidate reply is compared with the same turns.
def _indexed(turn: str) -> tuple[Words, frozenset[Words]]:
    said = words(turn)
    return said, frozenset(ngrams(said, 3))
