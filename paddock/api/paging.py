"""`limit` and `offset`, for the lists that grow."""

from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple, TypeVar

from fastapi import Depends, Query

T = TypeVar("T")


class Window(NamedTuple):
    limit: int
    offset: int

    def of(self, items: Sequence[T]) -> list[T]:
        return list(items[self.offset : self.offset + self.limit])


def _window(default: int, most: int) -> Callable[[int, int], Window]:
    def window(
        limit: Annotated[int, Query(ge=1, le=most)] = default,
        offset: Annotated[int, Query(ge=0, lt=2**31)] = 0,
    ) -> Window:
        return Window(limit, offset)

    return window


Page = Annotated[Window, Depends(_window(100, 500))]
# For small items, whose clients know nothing of pages.
LongPage = Annotated[Window, Depends(_window(10_000, 10_000))]
