"""Renders a comparison as a self-contained HTML file with no scripts."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from domain.evaluation.comparison import Comparison
from domain.evaluation.judging import NO_JUDGE


def comparison_report(comparison: Comparison) -> str:
    pages = Environment(loader=PackageLoader("paddock"), autoescape=True, undefined=StrictUndefined)
    return pages.get_template("comparison.html").render(result=comparison, no_judge=NO_JUDGE)
