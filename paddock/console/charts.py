"""Matplotlib charts as inline SVG, coloured by the page's style sheet."""

import io
import re
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec

from markupsafe import Markup, escape

from domain.arena.standing import PastStanding
from domain.deployment.latency import REFERENCE_LATENCY, Level

if TYPE_CHECKING:
    from matplotlib.axes import Axes

P = ParamSpec("P")

# Placeholder colours, which are replaced by CSS variables in the SVG.
QUIET, GRID, ACCENT, WARM, CARD = "#000001", "#000002", "#000003", "#000004", "#000005"
_VARIABLES = {QUIET: "quiet", GRID: "line", ACCENT: "accent", WARM: "warm", CARD: "card"}
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "paddock",
    "font.size": 11,
    "text.color": QUIET,
    "text.parse_math": False,
    "axes.edgecolor": GRID,
    "axes.labelcolor": QUIET,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "grid.color": GRID,
    "legend.frameon": False,
    "xtick.color": QUIET,
    "ytick.color": QUIET,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}
_draw_lock = threading.Lock()  # matplotlib's settings are global.


class Point(NamedTuple):
    id: str
    name: str
    x: float
    rating: float
    low: float
    high: float


def _chart(draw: Callable[Concatenate["Axes", P], str]) -> Callable[P, Markup]:
    """Turn a function that draws on axes and returns alt text into one that returns SVG.

    The result is cached, since pages that poll request the same chart repeatedly.
    """

    @wraps(draw)
    def render(*args: P.args, **kwargs: P.kwargs) -> Markup:
        from matplotlib import rc_context  # Slow to import, and only the console needs it.
        from matplotlib.figure import Figure

        with _draw_lock, rc_context(_STYLE):
            figure = Figure(figsize=(5, 3))
            axes = figure.add_axes((0.15, 0.17, 0.82, 0.79))
            axes.locator_params(nbins=5)
            label = draw(axes, *args, **kwargs)
            out = io.StringIO()
            figure.savefig(out, format="svg", transparent=True)
        _, _, body = out.getvalue().partition("</style>")
        svg = re.sub("<[^>]*>", _restyle_tag, body)
        opening = Markup(
            '<svg class="chart" viewBox="0 0 360 216" role="img" aria-label="{}"><defs>'
        )
        return opening.format(label) + Markup(svg)

    cached: Any = lru_cache(maxsize=128)(render)
    return cached  # type: ignore[no-any-return]


def rating_against(x_label: str, points: Sequence[Point]) -> Markup:
    """A scatter plot in which each point links to its submission and shows its name on hover."""
    names = {point.id: point.name for point in points}

    def link(found: re.Match[str]) -> str:
        return f'<a href="/s/{found[1]}" tabindex="-1"><title>{escape(names[found[1]])}</title>'

    svg = str(_scatter(x_label, tuple(points)))
    return Markup(re.sub(r'<a xlink:href="([\w-]+)"[^>]*>', link, svg))


@_chart
def _scatter(axes: "Axes", x_label: str, points: tuple[Point, ...]) -> str:
    _, _, x, rating, low, high = zip(*points, strict=True)
    axes.vlines(x, low, high, color=ACCENT, alpha=0.3, linewidth=2)
    dots = axes.scatter(x, rating, s=42, color=ACCENT, edgecolors=CARD, linewidths=1, zorder=3)
    dots.set_urls([point.id for point in points])
    axes.set(xlabel=x_label, ylabel="Rating")
    axes.margins(0.08)
    best = max(points, key=lambda point: point.rating)
    in_right_half = best.x > (min(x) + max(x)) / 2
    axes.annotate(
        _truncate(best.name),
        (best.x, best.rating),
        xytext=(-8 if in_right_half else 8, 0),
        textcoords="offset points",
        ha="right" if in_right_half else "left",
        va="center",
        fontsize=9,
    )
    quantity, _, _unit = x_label.lower().partition(",")
    return f"Rating against {quantity}, for {len(points)} submissions"


@_chart
def latency(axes: "Axes", levels: tuple[Level, ...]) -> str:
    clients = [level.batch_size for level in levels]
    axes.plot(clients, [level.latency_mean for level in levels], "o-", color=ACCENT, label="Mean")
    p90 = [level.latency_p90 for level in levels]
    axes.plot(clients, p90, ".:", color=QUIET, label="p90")
    axes.axhline(REFERENCE_LATENCY, color=WARM, linestyle="--", label=f"{REFERENCE_LATENCY} s")
    axes.set(ylabel="Seconds", ylim=(0, 1.3 * max(REFERENCE_LATENCY, *p90)))
    axes.legend(ncols=3, loc="upper left", borderaxespad=0, columnspacing=1.2)
    _set_concurrency_axis(axes, clients)
    return (
        f"Mean latency from {levels[0].latency_mean:.2f} to {levels[-1].latency_mean:.2f} seconds"
    )


@_chart
def throughput(axes: "Axes", levels: tuple[Level, ...]) -> str:
    clients = [level.batch_size for level in levels]
    rates = [level.throughput for level in levels]
    axes.plot(clients, rates, "o-", color=ACCENT)
    axes.set(ylabel="Requests per second", ylim=(0, 1.2 * max(rates)))
    _set_concurrency_axis(axes, clients)
    return f"Throughput of up to {max(rates):.2f} requests per second"


@_chart
def history(axes: "Axes", past: tuple[PastStanding, ...]) -> str:
    battles = [each.battles for each in past]
    low = [each.low for each in past]
    high = [each.high for each in past]
    axes.fill_between(battles, low, high, color=ACCENT, alpha=0.15, linewidth=0)
    axes.plot(battles, [each.rating for each in past], color=ACCENT, marker="o", markevery=[-1])
    axes.vlines(battles[-1], low[-1], high[-1], color=ACCENT, alpha=0.5, linewidth=2)
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.set(xlabel="Battles", ylabel="Rating")
    return f"Rating from {past[0].rating:.0f} to {past[-1].rating:.0f}, by battles"


def _truncate(name: str) -> str:
    return name if len(name) <= 26 else f"{name[:25]}…"


def _set_concurrency_axis(axes: "Axes", clients: list[int]) -> None:
    axes.set(xlabel="Concurrent requests", xlim=(0, 1.08 * max(clients) + 0.5))
    axes.locator_params("x", integer=True)


def _restyle_tag(tag: re.Match[str]) -> str:
    """Swap in the CSS colours. Only tags are edited: the text between them may be user input."""
    plain = re.sub(r' id="[a-z0-9.]+_\d+"|font-family:[^;"]*;?', "", tag[0])
    return re.sub("|".join(_VARIABLES), lambda colour: f"var(--{_VARIABLES[colour[0]]})", plain)
