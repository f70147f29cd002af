"""Where one request's tokens lie in its cache, with the prompt stored once for all candidates."""

from abc import ABC, abstractmethod
from typing import Self

import numpy as np

PROMPT = -1  # the owner of the slots that all candidates see


class Slots(ABC):
    """One append-only run of slots: the prompt, then a slot a step for each live candidate.

    A slot knows its owner and its position, and a query sees the prompt and its own slots. So
    all candidates meet the prompt in one matrix product, and a finished candidate is dropped by
    no longer appending for it.
    """

    def __init__(self, capacity: int, candidates: int) -> None:
        self.owner = np.empty(capacity, np.int32)
        self.position = np.empty(capacity, np.int32)
        self.new = slice(0, 0)  # the slots that the next pass through the model fills
        self._live = np.arange(candidates)
        self._next_position = 0

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def copy_from(self, other: Self, tokens: int) -> None:
        """Take the keys and values of the first tokens of another request's prompt."""

    def keep(self, rows: list[int]) -> None:
        self._live = self._live[rows]

    def open_prompt(self, tokens: int) -> None:
        self.new = slice(self.new.stop, self.new.stop + tokens)
        self.owner[self.new] = PROMPT
        self.position[self.new] = range(self._next_position, self._next_position + tokens)
        self._next_position += tokens

    def open_step(self) -> None:
        self.new = slice(self.new.stop, self.new.stop + len(self._live))
        self.owner[self.new], self.position[self.new] = self._live, self._next_position
        self._next_position += 1
