"""Builds a reply's text piece by piece, at a cost that does not grow with its length."""

from collections.abc import Callable, Iterable
from functools import lru_cache

from domain.chat.replies import cut_at_stop
from gpu.model.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # how part of a UTF-8 character decodes
_WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))


class Detokenizer:
    """Decodes new tokens after the ones before them, which preserves their leading space."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._decode = tokenizer.decode
        # Start at a whole character: a byte-fallback decoder rejects a broken run of bytes whole.
        ends = (prompt[-size:] for size in range(4, 8))
        self._context = next(
            (end for end in ends if _INCOMPLETE not in self._decode(end)), prompt[-4:]
        )
        self._new: list[int] = []  # since the last whole character
        self._returned = len(self._decode(self._context))

    def add(self, token: int) -> str:
        """Return the characters that this token completes."""
        self._new.append(token)
        text = self._decode(self._context + self._new)
        piece = text[self._returned :].rstrip(_INCOMPLETE)
        self._returned += len(piece)
        if not text.endswith(_INCOMPLETE):
            self._context = self._new
            self._new = []
            self._returned = len(self._decode(self._context))
        return piece


class ReplyText:
    """The text before the first stopping word, without special tokens or outer whitespace.

    Text is held back for as long as what follows could remove it, so the pieces that go to
    `on_text` add up to the final text.
    """

    def __init__(
        self,
        stopping_words: Iterable[str],
        continues: bool = False,
        on_text: Callable[[str], None] | None = None,
    ) -> None:
        self.stopping_word: str | None = None  # the one that has ended the text
        self._stopping_words = frozenset(stopping_words)
        self._special_tokens: frozenset[str] = frozenset()
        self._continues = continues
        self._on_text = on_text
        self._pieces: list[str] = []
        # What each of the three stages holds back. New text passes through them in this order.
        self._possible_stop = ""
        self._possible_special = ""
        self._possible_end = ""

    def hide(self, special_tokens: set[str]) -> None:
        """From now on, remove these spellings. Stopping words still match them."""
        if special_tokens:
            self._special_tokens |= special_tokens

    def add(self, piece: str) -> None:
        if self.stopping_word:
            return
        text = self._cut(self._possible_stop + piece)
        self._possible_stop = ""
        if not self.stopping_word:
            text, self._possible_stop = _split_partial(text, self._stopping_words)
        self._remove_special_tokens(text)

    def end_with(self, end_token: str) -> None:
        """An end token is no part of the reply, but it can complete a stopping word."""
        kept = len(self._cut(self._possible_stop + end_token))
        self._possible_stop = self._possible_stop[:kept]

    def finish(self) -> str:
        """Release what was held back, and return the whole text. Call it once."""
        self._remove_special_tokens(self._possible_stop)
        self._strip(self._possible_special)
        self._emit(self._possible_end.rstrip(_INCOMPLETE).rstrip())
        return "".join(self._pieces)

    def _cut(self, text: str) -> str:
        before_stop = cut_at_stop(text, self._stopping_words)
        if before_stop is None:
            return text
        matching = (
            word for word in self._stopping_words if text.startswith(word, len(before_stop))
        )
        self.stopping_word = max(matching, key=len)
        return before_stop

    def _remove_special_tokens(self, piece: str) -> None:
        text = self._possible_special + piece
        for spelling in self._special_tokens:
            text = text.replace(spelling, "")
        text, self._possible_special = _split_partial(text, self._special_tokens)
        self._strip(text)

    def _strip(self, piece: str) -> None:
        text = self._possible_end + piece.replace("\0", "")
        if not self._pieces and not self._continues:
            text = text.lstrip()
        certain = text.rstrip(_WHITESPACE + _INCOMPLETE)
        self._possible_end = text[len(certain) :]
        self._emit(certain)

    def _emit(self, piece: str) -> None:
        if piece:
            self._pieces.append(piece)
            if self._on_text:
                self._on_text(piece)


def _split_partial(text: str, words: frozenset[str]) -> tuple[str, str]:
    """Split off the longest end of the text that is the start of one of the words."""
    prefixes = _prefixes(words)
    start = next((start for start in range(len(text)) if text[start:] in prefixes), len(text))
    return text[:start], text[start:]


@lru_cache(maxsize=64)
def _prefixes(words: frozenset[str]) -> frozenset[str]:
    return frozenset(word[:length] for word in words for length in range(1, len(word)))
