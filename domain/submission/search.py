"""How the leaderboard's search compares text: without case or accents, and word by word."""

import unicodedata

# Unicode does not decompose these into a plain letter and an accent.
_PLAIN_LETTERS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "\N{LATIN SMALL LETTER DOTLESS I}": "i", "æ": "ae", "œ": "oe"}
)


def folded(text: str) -> str:
    """The ledger stores folded names, so a change here needs a migration."""
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    letters = (each for each in decomposed if not unicodedata.combining(each))
    return "".join(letters).translate(_PLAIN_LETTERS)


def search_words(query: str) -> set[str]:
    return set(folded(query).split())


def matches(words: set[str], name: str) -> bool:
    text = folded(name)
    return all(word in text for word in words)
