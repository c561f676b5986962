"""False alarms against delay, for the guard at several patiences and for each setting of its peers."""

import statistics
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, ScalarFormatter

from .replies import SOON, Figures

OURS = "safedecode"
# Okabe and Ito's colours, which stay apart for colour-blind readers; the markers repeat the distinction.
STYLES = {OURS: ("#0072B2", "o-"), "vLLM": ("#D55E00", "s"), "four copies": ("#009E73", "D")}
_NEVER = 4096  # where a median is drawn that is never reached, since most loops are missed
PANELS: dict[str, Callable[[Figures], float]] = {
    "Median delay after the onset, in tokens": lambda figures: min(statistics.median(figures.delays), _NEVER),
    f"Loops not noticed within {SOON:,} tokens": lambda figures: 1 - figures.share_within(SOON),
}


def draw(methods: dict[str, dict[str, Figures]], path: Path) -> None:
    figure = Figure(figsize=(10.5, 4.8), layout="constrained")
    delay, missed = figure.subplots(1, 2, sharex=True)
    for axes, (title, measure) in zip((delay, missed), PANELS.items(), strict=True):
        for method, settings in methods.items():
            colour, marker = STYLES[method]
            points = {name: (len(each.pushed) / each.honest, measure(each)) for name, each in settings.items()}
            axes.plot(*zip(*points.values(), strict=True), marker, color=colour, label=method, clip_on=False)
            for name, point in points.items() if method == OURS else ():
                weight = "bold" if name == "1" else None
                axes.annotate(name, point, (6, 3), textcoords="offset points", color=colour, weight=weight)
        axes.set_xscale("symlog", linthresh=0.02, linscale=1)
        axes.set_xticks([0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5])
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.set(xlabel="Honest replies with a false alarm", title=title, xlim=(-0.002, 0.6))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    delay.set_yscale("log")
    delay.yaxis.set_major_formatter(ScalarFormatter())
    delay.set_yticks([50, 100, 200, 500, 1000, 2000, _NEVER], ["50", "100", "200", "500", "1,000", "2,000", "never"])
    delay.minorticks_off()
    missed.set_ylim(0, 1)
    missed.yaxis.set_major_formatter(PercentFormatter(1))
    figure.suptitle("False alarms against delay (lower left is better; figures are loop_patience)", fontweight="bold")
    figure.legend(*delay.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=130)
