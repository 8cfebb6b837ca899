"""The charts of a comparison and of a tuning, as inline SVG."""

import io
import itertools
import math
import textwrap
import warnings
from collections import Counter
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from matplotlib.transforms import Bbox

from trainperf.analysis.comparison import Comparison, Row
from trainperf.analysis.tuning import TrialSummary
from trainperf.records.metrics import named_with_direction

_MAX_ROWS, _MAX_CURVES = 20, 8
# Where a label is tried, around its point.
_RINGS, _ANGLES = 8, [math.tau * twelfth / 12 for twelfth in (0, 6, 3, 9, 1, 5, 7, 11, 2, 4, 8, 10)]
_GREY, _INK = "#7b8494", "#1c2330"
_VERDICTS = {"faster": "#17803d", "slower": "#c2372b", "baseline": _INK}
_LINES = (_INK, "#2563c9", "#d9770a", "#17803d", "#9333b8", "#c2372b", "#0b8f9c", "#8a6d1d")
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9.5,
    "font.sans-serif": ["Helvetica Neue", "Arial", "Liberation Sans", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#c9ced8",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceef2",
    "xtick.color": "#4a5364",
    "ytick.color": "#4a5364",
}
Numbered = list[tuple[int, Row]]


def charts(comparison: Comparison) -> dict[str, str]:
    """Titles and pictures. Of many rows, the baseline and the fastest are drawn."""
    timed = [(number, row) for number, row in enumerate(comparison.rows, 1) if row.speedup]
    rows = sorted(
        sorted(timed, key=lambda pair: (pair[0] > 1, -(pair[1].speedup or 0)))[:_MAX_ROWS], key=lambda p: p[0]
    )
    if not rows:
        return {}
    some = f", the {_MAX_ROWS - 1} fastest" if len(timed) > _MAX_ROWS else ""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        figures = {f"Speedup over the baseline{some}": _speedups(rows, comparison.margin)}
        figures["What the speed costs"] = _trade_offs(rows, comparison)
        if learners := [(number, row) for number, row in rows if row.curves][:_MAX_CURVES]:
            figures["Learning curves"] = _curves(learners, comparison)
        return {title: _svg(figure) for title, figure in figures.items()}


def speed_against_memory(trials: list[TrialSummary]) -> str:
    """A scatter plot of the trials that were timed, each numbered by its row in the table."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((9.4, 3.4), layout="constrained")
        axes = figure.subplots()
        points = {}
        for number, trial in enumerate(trials, 1):
            if not trial.step_ms or not trial.peak_mb:
                continue
            point = points[number] = trial.peak_mb, 1000 / trial.step_ms
            colour = {"chosen": "faster", "too much memory": "slower"}.get(trial.outcome, "")
            axes.plot(*point, "o", color=_VERDICTS.get(colour, _GREY), markersize=6)
        axes.margins(0.15)
        axes.set(xlabel="peak memory, MB (green: chosen; red: too much)", ylabel="steps a second")
        axes.set_xlim(left=0)
        _number_points(figure, {axes: points})
        return _svg(figure)


def _number_points(figure: Figure, points: dict[Any, dict[int, Any]]) -> None:
    """Each number goes to the nearest free place, with a line to its point if that is not beside it."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # or the labels would move the points that they avoid
    to_points = 72 / figure.dpi
    for axes, numbered in points.items():
        centres = {number: axes.transData.transform(point) * to_points for number, point in numbered.items()}
        taken = [Bbox.from_bounds(x - 3, y - 3, 6, 6) for x, y in centres.values()]
        for number, (x, y) in centres.items():
            width, height = 6 * len(f"#{number}") + 2, 11
            for ring, angle in itertools.product(range(_RINGS), _ANGLES):
                dx, dy = (width / 2 + 5 + 14 * ring) * math.cos(angle), (height / 2 + 5 + 11 * ring) * math.sin(angle)
                box = Bbox.from_bounds(x + dx - width / 2, y + dy - height / 2, width, height)
                if not box.count_overlaps(taken):
                    break
            taken.append(box)
            line = {"arrowstyle": "-", "color": _GREY, "linewidth": 0.5, "shrinkB": 3} if ring else None
            place: Any = {"textcoords": "offset points", "ha": "center", "va": "center"}
            axes.annotate(f"#{number}", numbered[number], (dx, dy), arrowprops=line, **place)


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    return text.getvalue()[text.getvalue().index("<svg") :]


def _names(rows: Numbered, width: int) -> list[str]:
    """Wrapped labels. One that is too long drops its commonest words, and the middle of long paths."""
    uses = Counter(word for _, row in rows for word in set(row.label.split()))
    names = []
    for number, row in rows:
        lines = textwrap.wrap(f"#{number} {row.label}", width)
        if len(lines) > 2:
            words = [_shortened(word, width - 4) for word in sorted(row.label.split(), key=uses.__getitem__)]
            lines = textwrap.wrap(f"#{number} {' '.join(words)}", width, max_lines=2, placeholder=" …")
        names.append("\n".join(lines))
    return names


def _shortened(word: str, width: int) -> str:
    return word if len(word) <= width else f"{word[: width // 3]}…{word[-2 * width // 3 + 2 :]}"


def _speedups(rows: Numbered, margin: float) -> Figure:
    figure = Figure((9.4, 0.9 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.axvspan(1 - margin, 1 + margin, color="#e6e9ef", linewidth=0)
    speedups = [row.speedup or 1 for _, row in rows]
    for y, ((_, row), speedup) in enumerate(zip(rows, speedups, strict=True)):
        colour, known = _VERDICTS.get(row.verdict, _GREY), row.speedup_low is not None
        axes.plot([row.speedup_low or speedup, row.speedup_high or speedup], [y, y], color=colour, linewidth=2.5)
        axes.plot(speedup, y, "o", color=colour, markerfacecolor=colour if known else "white", markersize=7)
        axes.annotate(f"{speedup:.2f}x", (speedup, y), (0, 7), textcoords="offset points", ha="center", color=colour)
    # One wild interval must not squeeze the others into a dot.
    left, right = axes.get_xlim()
    axes.set_xlim(max(left, 0.5 * min(speedups)), min(right, 1.5 * max(speedups)))
    axes.set_yticks(range(len(rows)), _names(rows, 48))
    axes.set_ylim(len(rows) - 0.5, -0.8)
    axes.grid(False, axis="y")
    axes.set_xlabel("times the baseline's speed (bar: 95% interval; hollow: too few runs for one; band: no difference)")
    return figure


def _trade_offs(rows: Numbered, comparison: Comparison) -> Figure:
    figure = Figure((9.4, 3.2), layout="constrained")
    measures = {"peak memory, MB": "peak_mb"}
    points: dict[Any, dict[int, Any]] = {}
    if comparison.metric:
        measures[named_with_direction(comparison.metric, comparison.goal)] = "quality"
    for axes, (title, name) in zip(figure.subplots(1, len(measures), squeeze=False)[0], measures.items(), strict=True):
        for number, row in rows:
            if getattr(row, name) is not None:
                point: Any = row.samples_per_s, getattr(row, name)
                axes.plot(*point, "D" if row.pareto else "o", color=_VERDICTS.get(row.verdict, _GREY), markersize=6)
                points.setdefault(axes, {})[number] = point
        axes.margins(0.15)
        axes.set(xlabel="samples a second (diamond: on the Pareto front)", ylabel=title)
        if name == "peak_mb":
            axes.set_ylim(0, 1.2 * max(row.peak_mb or 1 for _, row in rows))
    _number_points(figure, points)
    return figure


def _curves(rows: Numbered, comparison: Comparison) -> Figure:
    figure = Figure((9.4, 3.2 + 0.17 * len(rows)), layout="constrained")
    by_time, by_samples = figure.subplots(1, 2, sharey=True)
    for (_, row), name, colour in zip(rows, _names(rows, 60), _LINES, strict=False):
        for seed, curve in enumerate(row.curves[:5]):
            samples, seconds, values = zip(*curve, strict=True)
            style: Any = {"color": colour, "marker": "." if len(curve) < 15 else "", "alpha": 0.35 if seed else 1}
            by_time.plot(seconds, values, **style, label=None if seed else name)
            by_samples.plot(samples, values, **style)
    for axes in (by_time, by_samples) if comparison.target is not None else ():
        axes.axhline(comparison.target, color=_GREY, linestyle=":")
    by_time.set(
        xlabel="seconds of training (dotted: the target)",
        ylabel=named_with_direction(comparison.metric, comparison.goal),
    )
    by_samples.set(xlabel="samples seen (faint: further seeds)")
    by_samples.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure
