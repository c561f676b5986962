"""An explanation as text. With no colour nothing is lost: the marks are signs, and the table has the rest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.style import Style
from rich.text import Text

from safedecode._report import steps
from safedecode._report.steps import MARKS, VERDICTS, Token, Verdict
from safedecode._report.text import MODE_STYLES, quoted

if TYPE_CHECKING:
    from safedecode._api.result import Result

_VERDICT_STYLES: dict[Verdict, Style] = {
    "paid": Style(color="red", bold=True, underline=True),
    "free": Style(bold=True),
    "spared": Style(),
    "exempt": Style(italic=True),
}
_MARK_STYLE = Style(color="yellow", bold=True)
_COLUMNS = ("step", "token", "mode", "role", "count", "probability", "what happened")


def view(tokens: Sequence[Token], result: Result, *, has_styles: bool, every_token: bool = False) -> Text:
    listed = [(at, token) for at, token in enumerate(tokens) if every_token or token.marks or token.paid]
    parts = [_reply(tokens), _legend(tokens, has_styles), _table(listed), Text(summary_line(tokens, result))]
    return Text("\n\n").join(part for part in parts if part)


def summary_line(tokens: Sequence[Token], result: Result) -> str:
    counts = steps.summary(tokens)
    figures = [f"{count} {steps.SUMMARY_LABELS[name]}" for name, count in counts.items() if count or name == "paid"]
    return f"{', '.join(figures)}; {steps.ending(result)}"


def _reply(tokens: Sequence[Token]) -> Text:
    text = Text()
    for token in tokens:
        space, word = steps.shown(token)
        text.append(space)
        text.append(steps.signs(token), _MARK_STYLE)
        text.append(word, MODE_STYLES[token.mode] + _VERDICT_STYLES[token.verdict])
    return text


def _legend(tokens: Sequence[Token], has_styles: bool) -> Text:
    used = {mark for token in tokens for mark in token.marks}
    lines = [
        Text.assemble((sign, _MARK_STYLE), f" {meaning}") for mark, (sign, meaning) in MARKS.items() if mark in used
    ]
    if has_styles:
        samples = [Text(mode, style) for mode, style in MODE_STYLES.items()]
        samples += [Text(VERDICTS[verdict], style) for verdict, style in _VERDICT_STYLES.items()]
        lines.insert(0, Text(" · ").join(samples))
    return Text("\n").join(lines)


def _table(listed: list[tuple[int, Token]]) -> Text:
    """Padded by hand: rich's `Table` takes seconds over thousands of rows, and wraps what `grep` should find."""
    if not listed:
        return Text()
    rows = [_COLUMNS, *(row for at, token in listed for row in _rows(at, token))]
    widths = [max(cell_len(row[column]) for row in rows) for column in range(len(_COLUMNS) - 1)]
    lines = [
        "  ".join([*(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=False)), row[-1]])
        for row in rows
    ]
    return Text.assemble((lines[0], "bold"), "\n", "\n".join(line.rstrip() for line in lines[1:]))


def _rows(at: int, token: Token) -> Iterator[tuple[str, ...]]:
    what = f"{steps.signs(token)} {token.reason}".lstrip()
    yield str(at), quoted(token.piece), token.mode, token.role, str(token.count), steps.movement(token), what
    if other := token.displaced:
        what = "the model's own choice" + (f"; lost {steps.amount(other.paid)}" if other.paid > 0 else "")
        yield "", quoted(other.piece), "", other.role, str(other.count), steps.movement(other), what
