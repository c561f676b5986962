"""The figures as Markdown tables, and the page that holds them."""

import re
from collections.abc import Callable
from typing import Any

from .figures import STRUCTURED, Figures
from .methods import DEFAULT, NO_PENALTY

Row = dict[str, Any]
Columns = dict[str, Callable[[Row], str]]

MAX_STOPWORD_CHANGE = 0.03
MAX_SENTENCE_CHANGE = 0.2
OPEN_ENDED = ("prose", "sampled", "openings", "distilgpt2", "gpt2")


def fill(page: str, blocks: dict[str, str]) -> str:
    """Put each block between its `<!-- name -->` and the next `<!-- end -->`."""
    for name, block in blocks.items():
        match = re.search(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", page, re.DOTALL)
        if not match:
            raise ValueError(f"the page has no <!-- {name} --> ... <!-- end --> to hold that table")
        page = f"{page[: match.start()]}{block}\n{page[match.end() :]}"
    return page


def report_tables(figures: Figures) -> dict[str, str]:
    return {
        "targets": _targets(figures),
        "summary": _table(figures, "harm", _SUMMARY),
        "structured": _table(figures, "harm", _task_columns(figures[NO_PENALTY.name])),
        "schema": _table(figures, "schema", _SCHEMA),
        "loops": _table(figures, "loops", _loop_columns(figures[NO_PENALTY.name])),
        "prose": _table(figures, "prose", _PROSE),
        "presets": _presets(figures),
    }


def tuning_table(figures: Figures) -> str:
    """A preset runs on one task only, so it has no figures over all of them."""
    overall = {
        name: lambda row, name=name: _SUMMARY[name](row) if "harm" in row else ""
        for name in ("prompts worse / better", "ends in a loop")
    }
    prose = {f"`prose`: {name}": _PROSE[name] for name in _PROSE if "change" in name or "4-grams" in name}
    return _table(figures, "prose", overall | prose)


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def _table(figures: Figures, needed: str, columns: Columns) -> str:
    rows = [[name, *(cell(row) for cell in columns.values())] for name, row in figures.items() if needed in row]
    return _markdown(["setting", *columns], rows)


def _interval(estimate: list[float], form: str = ".0%") -> str:
    value, low, high = (format(number, f"{form[:-3]}z{form[-3:]}") for number in estimate)
    return f"{value} ({low} to {high})"


def _valid_and_right(result: Row) -> str:
    return f"{result['valid']} / {round(result.get('agrees', result['right']), 1):g}"


_SUMMARY: Columns = {
    "harm": lambda row: _interval(row["harm"]),
    "prompts worse / better": lambda row: f"{row['worse']} / {row['better']}",
    "ends in a loop": lambda row: _interval(row["loops"]),
    "repeated 4-grams": lambda row: _interval(row["repeats"]),
    "the same, SmolLM2 only": lambda row: _interval(row["smollm2"]["repeats"]),
}
_SCHEMA: Columns = {
    "parses": lambda row: f"{row['schema']['valid']} of {row['schema']['prompts']}",
    "exactly right": lambda row: str(row["schema"]["right"]),
}
_PROSE: Columns = {
    "repeated 4-grams": lambda row: f"{row['prose']['repeats']:.1%}",
    "stopword share": lambda row: f"{row['prose']['stopwords']:.3f}",
    "stopword share, change": lambda row: _interval(row["prose"]["stopwords_change"], "+.3f"),
    "words a sentence": lambda row: f"{row['prose']['sentence']:.1f}",
    "words a sentence, change": lambda row: _interval(row["prose"]["sentence_change"], "+.0%"),
    "perplexity": lambda row: f"{row['prose']['perplexity']:.2f}",
}


def _task_columns(plain: Row) -> Columns:
    return {
        f"{task}, of {plain[task]['prompts']}": lambda row, task=task: _valid_and_right(row[task])
        for task in STRUCTURED
    }


def _loop_columns(plain: Row) -> Columns:
    def cell(result: Row) -> str:
        return f"{result['loops']} / {result['repeats']:.0%}"

    return {f"{t}, of {plain[t]['prompts']}": lambda row, t=t: cell(row[t]) for t in OPEN_ENDED}


def _targets(figures: Figures) -> str:
    ours, plain = figures[DEFAULT.name], figures[NO_PENALTY.name]
    behind = [t for t in STRUCTURED if any(ours[t][key] < plain[t][key] for key in ("valid", "right"))]
    loops, replies = (sum(ours[task][key] for task in OPEN_ENDED) for key in ("loops", "prompts"))
    stuck, structured = (sum(ours[task][key] for task in STRUCTURED) for key in ("loops", "prompts"))
    stopwords, sentence = ours["prose"]["stopwords_change"], ours["prose"]["sentence_change"]
    rows = [
        [
            "Structured tasks no worse than with no penalty",
            f"{ours['worse']} of {structured} prompts worse, {ours['better']} better",
            f"no: behind on {', '.join(behind)}" if behind else "yes",
        ],
        ["No open-ended reply ends in a loop", f"{loops} of {replies}", "no" if loops else "yes"],
        ["No structured reply ends in a loop", f"{stuck} of {structured}", "no" if stuck else "yes"],
        [
            f"Stopword share within {MAX_STOPWORD_CHANGE}",
            _interval(stopwords, "+.3f"),
            _verdict(stopwords, MAX_STOPWORD_CHANGE),
        ],
        [
            f"Sentence length within {MAX_SENTENCE_CHANGE:.0%}",
            _interval(sentence, "+.0%"),
            _verdict(sentence, MAX_SENTENCE_CHANGE),
        ],
    ]
    return _markdown(["target", "measured", "met"], rows)


def _verdict(change: list[float], limit: float) -> str:
    value, low, high = map(abs, change)
    if value > limit:
        return "no"
    return "yes" if max(low, high) <= limit else "yes, but the interval reaches past it"


def _presets(figures: Figures) -> str:
    rows = [
        [name, task, _valid_and_right(row[task]), _valid_and_right(figures[NO_PENALTY.name][task])]
        for name, row in figures.items()
        for task in STRUCTURED
        if task in row and "harm" not in row
    ]
    return _markdown(["setting", "task", "with it", "with no penalty"], rows)
