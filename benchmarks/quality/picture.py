"""Harm against looping, one curve a method."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from .figures import Row
from .methods import DEFAULT, NO_PENALTY, OURS

# Okabe and Ito's colours, which stay apart for colour-blind readers; the markers repeat the distinction.
STYLES = {
    OURS: ("#0072B2", "o"),
    "repetition_penalty": ("#D55E00", "s"),
    "no_repeat_ngram_size": ("#CC79A7", "v"),
    "frequency + presence": ("#E69F00", "^"),
    "DRY": ("#009E73", "D"),
    "log-probability form": ("#56B4E9", "P"),
    "exemption list": ("#777777", "X"),
}
LABELLED_STRENGTHS = ("1.05", "1.1", "1.3")
PANELS = {"loops": "Open-ended replies that end in a loop", "repeats": "Repeated 4-grams in those replies"}


def draw(figures: dict[str, Row], path: Path) -> None:
    figure = Figure(figsize=(10.5, 5.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (measure, label) in zip(panels, PANELS.items(), strict=True):
        _panel(axes, figures, measure)
        axes.set_xlabel(label)
    panels[0].set_ylabel("Harm: right answers lost on\nJSON, tool calls, code, copies and edits")
    figure.suptitle(
        "What it costs to stop repetition (lower left is better; bars are 95% intervals)", fontweight="bold"
    )
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def _panel(axes: Axes, figures: dict[str, Row], measure: str) -> None:
    origin = figures[NO_PENALTY.name]
    for method in STYLES:
        points = [row for row in figures.values() if row["method"] == method]
        _curve(axes, method, origin, points, measure)
    axes.plot(origin[measure][0], 0, "k*", markersize=13, zorder=5, label=NO_PENALTY.name)
    if default := figures.get(DEFAULT.name):
        spot, colour = (default[measure][0], default["harm"][0]), STYLES[OURS][0]
        arrow = {"arrowstyle": "-", "color": colour}
        axes.annotate(
            DEFAULT.name,
            spot,
            (16, -27),
            textcoords="offset points",
            color=colour,
            weight="bold",
            arrowprops=arrow,
        )
    axes.set_ylim(bottom=min(axes.get_ylim()[0], -0.16))
    axes.axhline(0, color="black", linewidth=0.6, zorder=0)
    axes.spines[["top", "right"]].set_visible(False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))


def _curve(axes: Axes, method: str, origin: dict[str, Any], points: list[dict[str, Any]], measure: str) -> None:
    """Each curve leaves from no penalty, and goes through the method's strengths from weak to strong."""
    colour, marker = STYLES[method]
    bold = method == OURS
    xs, ys = ([row[key][0] for row in (origin, *points)] for key in (measure, "harm"))
    style = {"color": colour, "zorder": 4 if bold else 2}
    axes.plot(
        xs,
        ys,
        marker=marker,
        markevery=slice(1, None),
        ms=7 if bold else 5,
        lw=3 if bold else 1.3,
        label=method,
        **style,
    )
    for row in points:
        (x, left, right), (y, bottom, top) = row[measure], row["harm"]
        if method == "repetition_penalty" and row["strength"] in LABELLED_STRENGTHS:
            axes.annotate(row["strength"], (x, y), (5, 4), textcoords="offset points", color=colour, fontsize=9)
        axes.plot([left, right, None, x, x], [y, y, None, bottom, top], lw=1, alpha=0.7 if bold else 0.3, **style)
