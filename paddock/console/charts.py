"""Charts by matplotlib, as inline SVG that takes its colours from the page's style sheet."""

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

# Stand-ins, which become CSS variables in the SVG.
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
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    "grid.color": GRID,
    "legend.frameon": False,
    **{f"{axis}tick.color": QUIET for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
}
_drawing = threading.Lock()  # matplotlib's settings are global.


class Point(NamedTuple):
    id: str
    name: str
    x: float
    rating: float
    low: float
    high: float


def _chart(draw: Callable[Concatenate["Axes", P], str]) -> Callable[P, Markup]:
    """`draw` gives the words for a screen reader. Pages that are polled ask for the same again."""

    @wraps(draw)
    def render(*args: P.args, **kwargs: P.kwargs) -> Markup:
        from matplotlib import rc_context  # Slow to import, and no route of the API needs it.
        from matplotlib.figure import Figure

        with _drawing, rc_context(_STYLE):
            figure, out = Figure(figsize=(5, 3)), io.StringIO()
            axes = figure.add_axes((0.15, 0.17, 0.82, 0.79))
            axes.locator_params(nbins=5)
            label = draw(axes, *args, **kwargs)
            figure.savefig(out, format="svg", transparent=True)
        svg = re.sub("<[^>]*>", _restyled, out.getvalue().partition("</style>")[2])
        opening = Markup(
            '<svg class="chart" viewBox="0 0 360 216" role="img" aria-label="{}"><defs>'
        )
        return opening.format(label) + Markup(svg)

    cached: Any = lru_cache(maxsize=128)(render)
    return cached  # type: ignore[no-any-return]


def rating_against(what: str, points: Sequence[Point]) -> Markup:
    """Each point links to its submission, and names it on hover."""
    names = {point.id: point.name for point in points}

    def link(found: re.Match[str]) -> str:
        return f'<a href="/s/{found[1]}" tabindex="-1"><title>{escape(names[found[1]])}</title>'

    return Markup(
        re.sub(r'<a xlink:href="([\w-]+)"[^>]*>', link, str(_scatter(what, tuple(points))))
    )


@_chart
def _scatter(axes: "Axes", what: str, points: tuple[Point, ...]) -> str:
    _, _, x, rating, low, high = zip(*points, strict=True)
    axes.vlines(x, low, high, color=ACCENT, alpha=0.3, linewidth=2)
    dots = axes.scatter(x, rating, s=42, color=ACCENT, edgecolors=CARD, linewidths=1, zorder=3)
    dots.set_urls([point.id for point in points])
    axes.set(xlabel=what, ylabel="Rating")
    axes.margins(0.08)
    best, middle = max(points, key=lambda point: point.rating), (min(x) + max(x)) / 2
    side = -1 if best.x > middle else 1
    place: Any = {
        "textcoords": "offset points",
        "ha": "left" if side > 0 else "right",
        "va": "center",
    }
    axes.annotate(_short(best.name), (best.x, best.rating), (8 * side, 0), fontsize=9, **place)
    return f"Rating against {what.lower().partition(',')[0]}, for {len(points)} submissions"


@_chart
def latency(axes: "Axes", levels: tuple[Level, ...]) -> str:
    clients = [level.batch_size for level in levels]
    axes.plot(clients, [level.latency_mean for level in levels], "o-", color=ACCENT, label="Mean")
    slow = [level.latency_p90 for level in levels]
    axes.plot(clients, slow, ".:", color=QUIET, label="p90")
    axes.axhline(REFERENCE_LATENCY, color=WARM, linestyle="--", label=f"{REFERENCE_LATENCY} s")
    axes.set(ylabel="Seconds", ylim=(0, 1.3 * max(REFERENCE_LATENCY, *slow)))
    axes.legend(ncols=3, loc="upper left", borderaxespad=0, columnspacing=1.2)
    _by_concurrency(axes, clients)
    return (
        f"Mean latency from {levels[0].latency_mean:.2f} to {levels[-1].latency_mean:.2f} seconds"
    )


@_chart
def throughput(axes: "Axes", levels: tuple[Level, ...]) -> str:
    clients, rates = [level.batch_size for level in levels], [level.throughput for level in levels]
    axes.plot(clients, rates, "o-", color=ACCENT)
    axes.set(ylabel="Requests a second", ylim=(0, 1.2 * max(rates)))
    _by_concurrency(axes, clients)
    return f"Throughput of up to {max(rates):.2f} requests a second"


@_chart
def history(axes: "Axes", past: tuple[PastStanding, ...]) -> str:
    battles = [each.battles for each in past]
    low, high = [each.low for each in past], [each.high for each in past]
    axes.fill_between(battles, low, high, color=ACCENT, alpha=0.15, linewidth=0)
    axes.plot(battles, [each.rating for each in past], color=ACCENT, marker="o", markevery=[-1])
    axes.vlines(battles[-1], low[-1], high[-1], color=ACCENT, alpha=0.5, linewidth=2)
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.set(xlabel="Battles", ylabel="Rating")
    return f"Rating from {past[0].rating:.0f} to {past[-1].rating:.0f}, by battles"


def _short(name: str) -> str:
    return name if len(name) <= 26 else f"{name[:25]}…"


def _by_concurrency(axes: "Axes", clients: list[int]) -> None:
    axes.set(xlabel="Requests at once", xlim=(0, 1.08 * max(clients) + 0.5))
    axes.locator_params("x", integer=True)


def _restyled(tag: re.Match[str]) -> str:
    """Only tags are changed, since the text between them may be a user's."""
    plain = re.sub(r' id="[a-z0-9.]+_\d+"|font-family:[^;"]*;?', "", tag[0])
    return re.sub("|".join(_VARIABLES), lambda colour: f"var(--{_VARIABLES[colour[0]]})", plain)
