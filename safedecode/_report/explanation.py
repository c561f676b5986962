"""`Explanation`: what `explain` returns, as text and as one HTML page.

With no colour the text loses nothing: the marks are signs, and the table has the rest. On the page the reply is plain
markup, and a script shows the details of one token at a time.
"""

import functools
import html
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import jinja2
from rich.cells import cell_len
from rich.console import RenderableType
from rich.style import Style
from rich.text import Text

from safedecode._api.result import Result
from safedecode._base.text_files import write_text
from safedecode._reading import MODES
from safedecode._report.steps import (
    MARKS,
    SUMMARY_LABELS,
    VERDICTS,
    Candidate,
    Token,
    Treatment,
    amount,
    ending,
    events,
    movement,
    shown,
    signs,
    summary,
)
from safedecode._report.text import MODE_STYLES, console, quoted, visible

_VERDICT_STYLES: dict[Treatment, Style] = {
    "paid": Style(color="red", bold=True, underline=True),
    "free": Style(bold=True),
    "spared": Style(),
    "exempt": Style(italic=True),
}
_MARK_STYLE = Style(color="yellow", bold=True)
_COLUMNS = ("step", "token", "mode", "role", "count", "probability", "what happened")
_BLOCK_TOKENS, _LONGEST_BLOCK = 150, 1000


@dataclass(frozen=True, repr=False)
class Explanation:
    """One reply, token by token. In a notebook it shows as a page; `print` gives plain text."""

    prompt: str
    result: Result
    tokens: tuple[Token, ...]

    @property
    def summary(self) -> dict[str, int]:
        """Counts of tokens, of repeats that were protected or penalised, and of the steps with each mark."""
        return summary(self.tokens)

    def show(self, file: IO[str] | None = None, *, every_token: bool = False) -> None:
        """Print the reply, in colour on a terminal, and a table of the steps at which something happened."""
        output = console(file)
        view = _view(self.tokens, self.result, has_styles=bool(output.color_system), every_token=every_token)
        output.print(view, soft_wrap=True)

    def to_html(self) -> str:
        """A page that needs no other file and no network."""
        return _page(self.prompt, self.result, self.tokens)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        write_text(Path(path), self.to_html())

    def __str__(self) -> str:
        return _view(self.tokens, self.result, has_styles=False).plain

    def __repr__(self) -> str:
        return f"<Explanation: {_summary_line(self.tokens, self.result)}>"

    def __rich__(self) -> RenderableType:
        return _view(self.tokens, self.result, has_styles=True)

    def _repr_html_(self) -> str:
        # In a frame, the page's styles and script and the notebook's cannot reach each other.
        return (
            '<div><iframe title="safedecode explanation" sandbox="allow-scripts" '
            f'style="width:100%;height:40rem;border:0" srcdoc="{html.escape(self.to_html())}"></iframe></div>'
        )


def _view(tokens: Sequence[Token], result: Result, *, has_styles: bool, every_token: bool = False) -> Text:
    listed = [(at, token) for at, token in enumerate(tokens) if every_token or token.marks or token.paid]
    parts = [_reply(tokens), _legend(tokens, has_styles), _table(listed), Text(_summary_line(tokens, result))]
    return Text("\n\n").join(part for part in parts if part)


def _summary_line(tokens: Sequence[Token], result: Result) -> str:
    counts = summary(tokens)
    figures = [f"{count} {SUMMARY_LABELS[name]}" for name, count in counts.items() if count or name == "paid"]
    return f"{', '.join(figures)}; {ending(result)}"


def _reply(tokens: Sequence[Token]) -> Text:
    text = Text()
    for token in tokens:
        space, word = shown(token)
        text.append(space)
        text.append(signs(token), _MARK_STYLE)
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
    what = f"{signs(token)} {token.reason}".lstrip()
    yield str(at), quoted(token.piece), token.mode, token.role, str(token.count), movement(token), what
    if other := token.displaced:
        what = "the model's own choice" + (f"; lost {amount(other.paid)}" if other.paid > 0 else "")
        yield "", quoted(other.piece), "", other.role, str(other.count), movement(other), what


@functools.cache
def template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("safedecode._report")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template(name)


def _page(prompt: str, result: Result, tokens: Sequence[Token]) -> str:
    spared = Counter(token.role for token in tokens if token.verdict == "spared")
    return template("page.html").render(
        prompt=visible(prompt),
        ending=ending(result),
        summary=[(name, count, SUMMARY_LABELS[name]) for name, count in summary(tokens).items()],
        blocks=[[(token, *_spaced(token), signs(token)) for token in block] for block in _blocks(tokens)],
        details=[_details(token) for token in tokens],
        modes=MODES,
        roles=spared.most_common(),
        verdicts=VERDICTS,
        marks=MARKS,
    )


def _blocks(tokens: Sequence[Token]) -> Iterator[Sequence[Token]]:
    """Runs of whole lines, so that the browser need lay out only those in sight. An endless line is broken too."""
    start = 0
    for end, token in enumerate(tokens, 1):
        if end == len(tokens) or end - start >= (_BLOCK_TOKENS if token.text.endswith("\n") else _LONGEST_BLOCK):
            yield tokens[start:end]
            start = end


def _spaced(token: Token) -> tuple[str, str]:
    """In prose, the space stays outside the word's underline. Elsewhere it is part of the block's background."""
    space, word = shown(token)
    return (space, word) if token.mode == "prose" else ("", space + word)


def _details(token: Token) -> dict[str, Any]:
    return {
        "piece": quoted(token.piece),
        "place": f"id {token.id} · {token.mode} · {token.role}",
        "reason": token.reason,
        "count": f"{token.count} counted, {token.seen} seen before",
        "probability": movement(token),
        "events": events(token),
        "alternatives": list(map(_alternative, token.alternatives)),
    }


def _alternative(other: Candidate) -> list[str]:
    return [quoted(other.piece), other.role, amount(other.paid) if other.paid else "", movement(other)]
