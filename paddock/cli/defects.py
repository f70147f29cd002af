"""Prints defect rates, with their examples."""

from rich.padding import Padding

from domain.submission.defect_rates import DefectRates, Rate
from paddock.cli import display


def print_defects(rates: DefectRates) -> None:
    rows = [_row("any", rates.any, "has at least one defect")]
    for defect, rate in rates.by_defect.items():
        if rate:
            rows.append(_row(defect, rate, defect.description))
        else:
            rows.append((defect, None, None, None, f"not checked: {rates.unchecked[defect]}"))
    headers = ("defect", f"of {rates.replies:,}", "rate", "95% interval", "the reply")
    display.print_table(headers, rows)
    for defect, rate in rates.found.items():
        if rate.examples:
            display.print_text(f"\nExamples of {defect}", "bold")
        for example in rate.examples:
            if example.last_message:
                _print_indented(f"after {example.last_message!r}", "dim")
            _print_indented(f"reply {example.text!r}")


def _row(name: str, rate: Rate, description: str) -> tuple[str | None, ...]:
    interval = f"{rate.low:.1%} to {rate.high:.1%}"
    return name, f"{rate.count:,}", f"{rate.rate:.1%}", interval, description


def _print_indented(text: str, style: str = "") -> None:
    display.out.print(Padding.indent(display.plain(text, style), 2))
