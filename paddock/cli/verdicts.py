"""Prints verdicts. The reason comes before the figures."""

from collections.abc import Sequence

from domain.evaluation import comparison_text
from domain.evaluation.comparison import Comparison, PairVerdict, Side
from domain.evaluation.decision import Decision
from domain.submission.defect_rates import shortened
from paddock.cli import display

EXAMPLE_CHARACTERS = 120


def print_comparison(result: Comparison) -> None:
    _print_decision(result, result.verdict)
    display.print_text(comparison_text.judge_line(result), "dim")
    for caveat in comparison_text.caveats(result):
        display.print_text(caveat, "yellow")

    display.print_text("")
    rows = comparison_text.defect_rows(result) + comparison_text.fact_rows(result)
    display.print_table(("", *map(comparison_text.known_as, (result.a, result.b))), rows)
    for note in comparison_text.speed_notes(result):
        display.print_text(note, "dim")
    if turns := comparison_text.turn_rows(result):
        display.print_text("")
        display.print_table(turns[0], turns[1:])
    if examples := _examples(result.a) + _examples(result.b):
        display.print_text("")
        display.print_table(("id", "defect", "example"), examples)


def print_verdicts(verdicts: Sequence[PairVerdict]) -> None:
    for each in verdicts:
        display.print_text("")
        _print_decision(
            each, each.verdict if each.winner else f"{each.verdict}: {each.a}, {each.b}"
        )
        if each.incomplete:
            display.print_text(each.incomplete, "yellow")


def _print_decision(decision: Decision, headline: str) -> None:
    if decision.disagreement:
        display.print_text(decision.disagreement, "bold yellow")
    display.print_text(f"{headline}.", "bold")
    display.print_text(decision.reason)


def _examples(side: Side) -> list[tuple[str, str, str]]:
    found = side.defects.found if side.defects else {}
    return [(side.name, defect, _one_line(rate.examples[0].text)) for defect, rate in found.items()]


def _one_line(text: str) -> str:
    """`textwrap.shorten` would leave nothing of a text without spaces."""
    return shortened(" ".join(text.split()), EXAMPLE_CHARACTERS)
