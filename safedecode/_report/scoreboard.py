"""Ways of decoding, scored over many prompts, in one table."""

import re
from dataclasses import asdict, dataclass
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from safedecode._api.result import Result
from safedecode._loops import find_loops
from safedecode._report.comparison import json_verdict
from safedecode._report.text import visible

# Scripts without spaces (Thai, kana and Han) count a character as a word.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]|[^\W\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]+")


@dataclass
class Score:
    name: str
    options: dict[str, Any]
    replies: int = 0
    tokens: int = 0
    loops: int = 0  # replies that hold one
    four_grams: int = 0
    repeated_four_grams: int = 0  # that their reply has had before
    with_json: int = 0
    valid_json: int = 0
    changed: int = 0

    def add(self, prompt: str, result: Result, baseline: Result) -> None:
        words = _WORD.findall(result.text.lower())
        grams = list(zip(words, words[1:], words[2:], words[3:], strict=False))
        parses = json_verdict(result)[0]
        self.replies += 1
        self.tokens += len(result.token_ids)
        self.loops += bool(find_loops(result.text, prompt, truncated=result.finish_reason == "length"))
        self.four_grams += len(grams)
        self.repeated_four_grams += len(grams) - len(set(grams))
        # JSON that a penalty broke past recognition still counts against it.
        self.with_json += parses is not None or result.valid is False or json_verdict(baseline)[0] is not None
        self.valid_json += bool(parses) and result.valid is not False
        self.changed += result.text != baseline.text

    def data(self) -> dict[str, Any]:
        return asdict(self)


def scoreboard_view(scores: list[Score]) -> Group:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("", overflow="fold")
    for heading in ("loops", "repeated\n4-grams", "valid JSON", "answers\nchanged", "mean\ntokens"):
        table.add_column(heading, justify="right", no_wrap=True)
    for score in scores:
        table.add_row(
            Text(visible(score.name)),
            str(score.loops),
            f"{score.repeated_four_grams / max(score.four_grams, 1):.1%}",
            f"{score.valid_json} of {score.with_json}" if score.with_json else "-",
            str(score.changed),
            f"{score.tokens / score.replies:.0f}",
        )
    notes = [f"{scores[0].replies:,} prompts. An answer has changed if its text is not that of {scores[0].name}."]
    notes += [
        f"{score.name}: " + ", ".join(f"{name}={value!s:.60}" for name, value in score.options.items())
        for score in scores
        if score.options
    ]
    return Group(table, Text("\n" + visible("\n".join(notes)), "dim"))
