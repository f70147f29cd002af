"""Renders a comparison as HTML with no scripts: as a file of its own, or as part of a page."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from domain.evaluation import comparison_text
from domain.evaluation.comparison import Comparison
from domain.evaluation.exchange import Exchange

_FILTERS = {
    "a-lost": "A lost",
    "b-lost": "B lost",
    "a-defect": "Defects in A",
    "b-defect": "Defects in B",
    "truncated": "Truncated",
    "failed": "Failed",
}

_templates = Environment(
    loader=PackageLoader("paddock.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def comparison_report(comparison: Comparison) -> str:
    body = report_body(comparison)
    return _templates.get_template("file.html").render(result=comparison, body=body)


def report_body(comparison: Comparison) -> Markup:
    """It brings its own styles, which affect nothing around it."""
    tags = [_tags(exchange) for exchange in comparison.exchanges]
    filters = [(tag, label, sum(tag in each for each in tags)) for tag, label in _FILTERS.items()]
    body = _templates.get_template("body.html").render(
        result=comparison,
        text=comparison_text,
        exchanges=zip(comparison.exchanges, tags, strict=True),
        filters=[each for each in filters if each[2]],
    )
    return Markup(body)


def _tags(exchange: Exchange) -> list[str]:
    """The filters that show this conversation."""
    rounds = exchange.rounds
    lead = sum(each.score - 0.5 for each in rounds if each.score is not None)
    applies = {
        "a-lost": lead < 0,
        "b-lost": lead > 0,
        "a-defect": any(each.a.defects for each in rounds),
        "b-defect": any(each.b.defects for each in rounds),
        "truncated": any(each.a.truncated or each.b.truncated for each in rounds),
        "failed": any(each.failed for each in rounds),
    }
    return [tag for tag in _FILTERS if applies[tag]]
