"""The figures as Markdown tables, and the page that holds them."""

import re

from .figures import Figures, Row, tradeoff
from .methods import DEFAULT, NO_PENALTY, STRONG
from .plan import ANSWERS, CORE

OPEN_ENDED = ("prose", "long", "sampled", "openings")
_CORE = [setting.name for setting in CORE]


def fill(page: str, blocks: dict[str, str]) -> str:
    """Put each block between its `<!-- name -->` and the next `<!-- end -->`."""
    for name, block in blocks.items():
        match = re.search(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", page, re.DOTALL)
        if not match:
            raise ValueError(f"the page has no <!-- {name} --> ... <!-- end --> to hold that table")
        page = f"{page[: match.start()]}{block}\n{page[match.end() :]}"
    return page


def report_tables(figures: Figures) -> dict[str, str]:
    return {"prose": prose_table(figures), "answers": answers_table(figures), "peers": _peers_table(figures)}


def prose_table(figures: Figures) -> str:
    """The default against no penalty and the rival, a row for each model and open-ended task."""
    header = ["model", "task", "replies", *_CORE, "stopword share", "sentence length"]
    rows = []
    for model, by_setting in figures.items():
        for task in (task for task in OPEN_ENDED if task in by_setting.get(DEFAULT.name, ())):
            ours = by_setting[DEFAULT.name][task]
            changes = [f"{ours['stopwords_change'][0]:+z.3f}", f"{ours['sentence_change'][0]:+z.0%}"]
            cells = [_repetition(by_setting[name][task]) for name in _CORE]
            rows.append([_short(model), f"`{task}`", str(ours["prompts"]), *cells, *changes])
    return markdown(header, rows)


def answers_table(figures: Figures) -> str:
    settings = [*_CORE, STRONG.name]
    rows = [
        [_short(model), f"`{task}`", str(result["prompts"]), *(_right(by_setting[name][task]) for name in settings)]
        for model, by_setting in figures.items()
        for task, result in by_setting[NO_PENALTY.name].items()
        if task in ANSWERS
    ]
    return markdown(["model", "task", "prompts", *settings], rows)


def tuning_table(figures: Figures) -> str:
    settings = next(iter(figures.values()))
    rows = [[name, *(_repetition(each[name]["prose"]) for each in figures.values())] for name in settings]
    return markdown(["setting", *map(_short, figures)], rows)


def _peers_table(figures: Figures) -> str:
    rows = [
        [
            name,
            _interval(row["harm"]),
            f"{row['lost']} / {row['gained']}",
            f"{row['loops'][0]:.0%}",
            _interval(row["repeats"], ".1%"),
        ]
        for name, row in tradeoff(figures).items()
    ]
    return markdown(["setting", "harm", "answers lost / gained", "ends in a loop", "repeated 4-grams"], rows)


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def _short(model: str) -> str:
    return model.partition("/")[2].removesuffix("-Instruct")


def _interval(estimate: list[float], form: str = ".0%") -> str:
    value, low, high = (format(number, f"z{form}") for number in estimate)
    return f"{value} ({low} to {high})"


def _repetition(result: Row) -> str:
    return f"{result['repeats'][0]:.1%}" + (f", {result['loops']} looping" if result["loops"] else "")


def _right(result: Row) -> str:
    return f"{round(result['right'], 1):g}" + (f" ({result['lost']} lost)" if result["lost"] else "")
