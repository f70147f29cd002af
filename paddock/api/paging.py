"""The `limit` and `offset` query parameters of list routes."""

from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple, TypeVar

from fastapi import Depends, Query

T = TypeVar("T")


class Page(NamedTuple):
    limit: int
    offset: int

    def slice(self, items: Sequence[T]) -> list[T]:
        return list(items[self.offset : self.offset + self.limit])


def _page_dependency(default_limit: int, max_limit: int) -> Callable[[int, int], Page]:
    def page(
        limit: Annotated[int, Query(ge=1, le=max_limit)] = default_limit,
        offset: Annotated[int, Query(ge=0, lt=2**31)] = 0,
    ) -> Page:
        return Page(limit, offset)

    return page


PageDep = Annotated[Page, Depends(_page_dependency(100, 500))]
# For lists of small items whose clients do not paginate.
LargePageDep = Annotated[Page, Depends(_page_dependency(10_000, 10_000))]
