"""`Explanation`: what happened to each token of a reply, in words, as text and as one HTML page.

With no colour the text loses nothing: the marks are signs, and the table has the rest. On the page the reply is plain
markup, and a script shows the details of one token at a time.
"""

import functools
import html
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import jinja2
from rich.cells import cell_len
from rich.console import RenderableType
from rich.style import Style
from rich.text import Text

from safedecode._api.result import Result
from safedecode._base import Change
from safedecode._base.text_files import write_text
from safedecode._reading import MODES, Mode
from .source_view import source_runs
from .text import MODE_STYLES, console, quoted, visible

Treatment = Literal["spared", "exempt", "free", "paid"]
Mark = Literal["changed", "loop", "schema", "budget"]

_SHOWN_WISH = 40  # characters
MARKS: dict[Mark, tuple[str, str]] = {
    "changed": ("◆", "the policy changed the top choice"),
    "loop": ("↻", "the loop guard acted"),
    "schema": ("■", "the schema forced the token"),
    "budget": ("▼", "the budget forced the token"),
}
VERDICTS: dict[Treatment, str] = {
    "paid": "content that was penalised",
    "free": "content with no penalty",
    "spared": "protected by its role",
    "exempt": "exempt",
}
SUMMARY_LABELS = {
    "tokens": "tokens",
    "repeats_spared": "repeats protected",
    "paid": "penalised",
    "changed": "choices changed",
    "loop": "loop guard steps",
    "schema": "forced by the schema",
    "budget": "forced by the budget",
}
ENDINGS = {"stop": "ended by itself", "length": "cut off at the budget", "closed": "closed for the model"}


@dataclass(frozen=True, slots=True)
class Candidate:
    """A token that could have come at one step. Probabilities are those before any temperature or top-p."""

    id: int
    piece: str
    """The token as the tokenizer has it, with escapes for the bytes of an unfinished character."""
    role: str
    count: int
    """How often it had been counted: as content, and within the window."""
    before: float
    after: float
    paid: float
    """What its score lost to penalties, biases and the loop guard: infinite if it was banned or masked."""


@dataclass(frozen=True, slots=True)
class Token(Candidate):
    """The token that did come."""

    text: str
    """What it added to the reply: nothing for a control token, or for a character's first bytes."""
    mode: Mode
    seen: int
    """How often it stands earlier in the reply, counted or not."""
    verdict: Treatment
    reason: str
    marks: tuple[Mark, ...]
    displaced: Candidate | None
    """The model's own top choice, where that was no longer on top."""
    alternatives: tuple[Candidate, ...]
    """The other tokens whose probability moved most."""


def shown(token: Token) -> tuple[str, str]:
    """What stands for a token in the reply: its leading spaces, and the rest. A control token has its name."""
    text = visible(token.text or (token.piece if token.role == "special" else ""))
    word = text.lstrip(" ") or text
    return text[: len(text) - len(word)], word


def signs(token: Token) -> str:
    return "".join(MARKS[mark][0] for mark in token.marks)


def amount(loss: float) -> str:
    if loss == math.inf:
        return "all"
    if abs(loss) < 0.01:
        return f"{loss:.3g}"
    return f"{loss:.2f}"


def percent(probability: float) -> str:
    if probability == 0:
        return "0%"
    if probability < 0.0005:
        return "<0.1%"
    return f"{probability:.1%}"


def movement(candidate: Candidate) -> str:
    return f"{percent(candidate.before)} → {percent(candidate.after)}"


def events(token: Token) -> list[str]:
    """A line for each of the token's marks, and one for the choice that it displaced."""
    lines = [" ".join(MARKS[mark]) for mark in token.marks]
    if token.displaced:
        lines.append(f"the model's own choice was {quoted(token.displaced.piece)}, {movement(token.displaced)}")
    return lines


def change_text(change: Change) -> str:
    wanted = f"; the model wanted {quoted(change.wanted[-_SHOWN_WISH:])}" if change.wanted else ""
    return f"{quoted(change.pointer)} ({change.cause}{wanted})"


def ending(result: Result) -> str:
    """One line that says how a reply ended, whether it is valid, and what was changed in it."""
    notes = [ENDINGS[result.finish_reason]]
    if result.valid is not None:
        notes.append("valid" if result.valid else f"not valid: {result.error}")
    if result.changes:
        notes.append(f"not the model's own: {', '.join(map(change_text, result.changes))}")
    if result.ungrounded:
        notes.append(f"not in the source: {', '.join(map(quoted, result.ungrounded))}")
    if result.discarded:
        notes.append(f"{len(result.discarded)} characters of a loop were rewound")
    return visible("; ".join(notes), keep="")


_VERDICT_STYLES: dict[Treatment, Style] = {
    "paid": Style(color="red", bold=True, underline=True),
    "free": Style(bold=True),
    "spared": Style(),
    "exempt": Style(italic=True),
}
_MARK_STYLE = Style(color="yellow", bold=True)
_COLUMNS = ("step", "token", "mode", "role", "count", "probability", "what happened")
_BLOCK_TOKENS = 150
_LONGEST_BLOCK = 1000


@dataclass(frozen=True, repr=False)
class Explanation:
    """One reply, token by token. In a notebook it shows as a page; `print` gives plain text."""

    prompt: str
    result: Result
    tokens: tuple[Token, ...]
    source: str = ""
    """With `source=`, the text that `result.evidence` has places in."""

    @property
    def summary(self) -> dict[str, int]:
        """Counts of tokens, of repeats that were protected or penalised, and of the steps with each mark."""
        repeats = Counter(token.verdict for token in self.tokens if token.seen)
        marks = Counter(mark for token in self.tokens for mark in token.marks)
        return {
            "tokens": len(self.tokens),
            "repeats_spared": repeats["spared"] + repeats["exempt"],
            "paid": sum(token.verdict == "paid" for token in self.tokens),
            **{mark: marks[mark] for mark in MARKS},
        }

    def show(self, file: IO[str] | None = None, *, every_token: bool = False) -> None:
        """Print the reply, in colour on a terminal, and a table of the steps at which something happened."""
        output = console(file)
        output.print(self._view(has_styles=bool(output.color_system), every_token=every_token), soft_wrap=True)

    def to_html(self) -> str:
        """A page that needs no other file and no network."""
        return template("page.html").render(
            prompt=visible(self.prompt),
            source=list(source_runs(self.source, self.result.evidence or {})),
            ungrounded=[quoted(pointer) for pointer in self.result.ungrounded or ()],
            ending=ending(self.result),
            summary=[(name, count, SUMMARY_LABELS[name]) for name, count in self.summary.items()],
            blocks=[[(token, *_spaced(token), signs(token)) for token in block] for block in _blocks(self.tokens)],
            details=[_details(token) for token in self.tokens],
            modes=MODES,
            roles=Counter(token.role for token in self.tokens if token.verdict == "spared").most_common(),
            verdicts=VERDICTS,
            marks=MARKS,
        )

    def save_html(self, path: str | os.PathLike[str]) -> None:
        write_text(Path(path), self.to_html())

    def __str__(self) -> str:
        return self._view(has_styles=False).plain

    def __repr__(self) -> str:
        return f"<Explanation: {self._summary_line()}>"

    def __rich__(self) -> RenderableType:
        return self._view(has_styles=True)

    def _repr_html_(self) -> str:
        # In a frame, the page's styles and script and the notebook's cannot reach each other.
        return (
            '<div><iframe title="safedecode explanation" sandbox="allow-scripts" '
            f'style="width:100%;height:40rem;border:0" srcdoc="{html.escape(self.to_html())}"></iframe></div>'
        )

    def _view(self, *, has_styles: bool, every_token: bool = False) -> Text:
        listed = [(at, token) for at, token in enumerate(self.tokens) if every_token or token.marks or token.paid]
        parts = [_reply(self.tokens), _legend(self.tokens, has_styles), _table(listed), Text(self._summary_line())]
        return Text("\n\n").join(part for part in parts if part)

    def _summary_line(self) -> str:
        figures = [f"{count} {SUMMARY_LABELS[name]}" for name, count in self.summary.items() if count or name == "paid"]
        return f"{', '.join(figures)}; {ending(self.result)}"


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
    """The table of the listed steps, as padded lines.

    Rich's `Table` takes seconds over thousands of rows, and wraps what `grep` should find.
    """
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


def _blocks(tokens: Sequence[Token]) -> Iterator[Sequence[Token]]:
    """Runs of whole lines, so that the browser need lay out only those in sight. An endless line is broken too."""
    start = 0
    for end, token in enumerate(tokens, 1):
        if end == len(tokens) or end - start >= (_BLOCK_TOKENS if token.text.endswith("\n") else _LONGEST_BLOCK):
            yield tokens[start:end]
            start = end


def _spaced(token: Token) -> tuple[str, str]:
    """Splits a token's text into what stands before its markup and what stands inside.

    In prose, the space stays outside the word's underline. Elsewhere it is part of the block's background.
    """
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
