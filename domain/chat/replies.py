"""Where a reply ends, and which replies the built-in ranker passes over."""

import re
from collections.abc import Iterable, Sequence

from domain.chat.conversation import Candidate, Conversation
from domain.chat.formatter import fill

_PHRASE = 4  # words


def stopping_words(words: Iterable[str], conversation: Conversation) -> list[str]:
    filled = (fill(word, conversation.names) for word in words)
    return [word for word in filled if word]


def cut_at_stop(text: str, words: Iterable[str]) -> str | None:
    """The text before the first stopping word, or None if it holds none."""
    starts = [start for word in words if (start := text.find(word)) >= 0]
    return text[: min(starts)] if starts else None


def tidy(text: str, special_tokens: Iterable[str]) -> str:
    for spelling in special_tokens:
        text = text.replace(spelling, "")
    return text.replace("\0", "").rstrip("\N{REPLACEMENT CHARACTER}").strip()


def pick_best(candidates: Sequence[Candidate], conversation: Conversation) -> Candidate:
    """The best score among the least flawed: cut off, then repeated, then empty is worse."""
    said = {_words(message.message) for message in conversation.chat_history}

    def merit(candidate: Candidate) -> tuple[bool, bool, bool, float]:
        words = _words(candidate.text)
        repeated = (bool(words) and words in said) or _loops(words)
        return bool(candidate.text), not repeated, candidate.finish == "stop", candidate.score

    return max(candidates, key=merit)


def fallback_score(text: str, log_probability: float) -> float:
    """The order of `pick_best` as one number, for a reply of which only the text is known."""
    finished = bool(re.search(r"""[.!?…"'*)`]$""", text))
    return 1e4 * bool(text) + 1e3 * (not _loops(_words(text))) + 1e2 * finished + log_probability


def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.lower()))


def _loops(words: tuple[str, ...]) -> bool:
    """Whether more than a quarter of the reply's phrases stood in it before."""
    phrases = [words[start : start + _PHRASE] for start in range(len(words) - _PHRASE + 1)]
    return len(set(phrases)) < 0.75 * len(phrases)
