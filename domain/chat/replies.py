"""Stopping words, and how Paddock's own rankers choose among candidates."""

import re
from collections.abc import Iterable, Sequence

from domain.chat.conversation import Candidate, Conversation
from domain.chat.defects import Defect, find_defects
from domain.chat.formatter import fill

LOG_PROBABILITY_RANKER = "built-in"  # its released name
_NGRAM_WORDS = 4


def stopping_words(words: Iterable[str], conversation: Conversation) -> list[str]:
    filled = (fill(word, conversation.names) for word in words)
    return [word for word in filled if word]


def cut_at_stop(text: str, words: Iterable[str]) -> str | None:
    """The text before the first stopping word, or None if there is none."""
    starts = [start for word in words if (start := text.find(word)) >= 0]
    return text[: min(starts)] if starts else None


def without_partial(text: str, words: Iterable[str]) -> str:
    """The text without its longest end that is the start of one of the words."""
    sizes = (size for word in words for size in range(1, len(word)) if text.endswith(word[:size]))
    return text[: len(text) - max(sizes, default=0)]


def pick_without_defects(candidates: Sequence[Candidate], conversation: Conversation) -> Candidate:
    """The default ranker's choice: the best score among the least defective.

    A refusal does not count, or best-of-N would search for the one sample that complies.
    """

    def sort_key(candidate: Candidate) -> tuple[bool, bool, bool, float]:
        defects = set(find_defects(conversation, candidate.text, candidate.finish))
        serious = defects - {Defect.CUT_OFF, Defect.REFUSAL}
        finished = Defect.CUT_OFF not in defects
        return Defect.EMPTY not in defects, not serious, finished, candidate.score

    return max(candidates, key=sort_key)


def pick_best(candidates: Sequence[Candidate], conversation: Conversation) -> Candidate:
    """The log-probability ranker's choice. Empty is worst, then repeated, then cut off.

    It has rules of its own, so that its submissions keep replying as they did when they were rated.
    """
    earlier = {_words(message.message) for message in conversation.chat_history}

    def sort_key(candidate: Candidate) -> tuple[bool, bool, bool, float]:
        words = _words(candidate.text)
        repeated = (bool(words) and words in earlier) or _is_repetitive(words)
        return bool(candidate.text), not repeated, candidate.finish == "stop", candidate.score

    return max(candidates, key=sort_key)


def fallback_score(text: str, log_probability: float) -> float:
    """Express `pick_best`'s order as one number, for a reply known only by its text."""
    score = 0.0
    if text:
        score += 1e4
    if not _is_repetitive(_words(text)):
        score += 1e3
    if re.search(r"""[.!?…"'*)`]$""", text):  # It looks finished.
        score += 1e2
    return score + log_probability


def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.lower()))


def _is_repetitive(words: tuple[str, ...]) -> bool:
    """Whether more than a quarter of the reply's n-grams are repeats."""
    ngrams = [words[start : start + _NGRAM_WORDS] for start in range(len(words) - _NGRAM_WORDS + 1)]
    return len(set(ngrams)) < 0.75 * len(ngrams)
