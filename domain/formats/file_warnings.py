"""Collects what a reader skipped or could not apply, grouped by cause."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from domain.errors import InvalidInput, encodable

MAX_CAUSES = 20  # of each kind, listed for one file
MAX_PLACES = 20  # listed for one cause


class FileWarnings:
    """A place is text such as "line 2", or "" for the whole file."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._skipped: dict[str, list[str]] = defaultdict(list)
        self._notes: dict[str, list[str]] = defaultdict(list)

    def skip(self, place: str, error: InvalidInput) -> None:
        self._skipped[str(error)].append(place)

    def note(self, place: str, text: str) -> None:
        self._notes[text].append(place)

    @contextmanager
    def skipping(self, place: str) -> Iterator[None]:
        """Skip the row at this place if the block finds it invalid."""
        try:
            yield
        except InvalidInput as error:
            self.skip(place, error)

    def lines(self) -> list[str]:
        skipped = [f"Skipped {line}" for line in self._lines(self._skipped)]
        return skipped + self._lines(self._notes)

    def refusal(self, expected: str) -> InvalidInput:
        """The error for a file in which nothing was usable."""
        causes = self._lines(self._skipped)
        return InvalidInput("\n".join(causes) or f"{self._name} contains no {expected}.")

    def _lines(self, places_by_cause: dict[str, list[str]]) -> list[str]:
        causes = list(places_by_cause.items())
        lines = [f"{self._where(places)}: {cause}" for cause, places in causes[:MAX_CAUSES]]
        rest = [place for _, places in causes[MAX_CAUSES:] for place in places]
        if rest:
            lines.append(f"{self._where(rest)}: other causes, too many to list.")
        return list(map(encodable, lines))

    def _where(self, places: list[str]) -> str:
        distinct = [place for place in dict.fromkeys(places) if place]
        listed = ", ".join([self._name, *distinct[:MAX_PLACES]])
        more = len(distinct) - MAX_PLACES
        return f"{listed} and {more:,} more" if more > 0 else listed


def refuse(name: str, place: str, error: InvalidInput) -> InvalidInput:
    """The error for a file that is read whole or not at all."""
    return InvalidInput(f"{name}, {place}: {error.cause}", error.remedy)
