"""Ways of decoding side by side: their replies to one prompt, or their scores over many."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from safedecode._api.result import Result
from safedecode._loops import find_loops
from safedecode._reading.words import WORD
from safedecode._vocabulary import Vocabulary
from .explanation import ENDINGS, change_text
from .text import quoted, visible

# What may stand around a document inside its span: fence lines, and the markers of a tool call.
_WRAPPING = re.compile(r"(?:\s+|[`~]{3,}.*|<[^<>\n]*>|\[[A-Z_]{2,}\])*")
_EXCERPT_CHARACTERS = 24  # before the place where two replies part
_EXCERPT_TOKENS = 4  # after it


@dataclass(frozen=True)
class Column:
    name: str
    options: dict[str, Any]
    result: Result
    vocabulary: Vocabulary

    def text_of(self, start: int, end: int) -> str:
        return self.vocabulary.join(self.result.token_ids[start:end]).decode(errors="ignore")


def parting(one: Column, other: Column) -> int | None:
    """The index of the first token in which two replies differ; None if they are the same."""
    pairs = itertools.zip_longest(one.result.token_ids, other.result.token_ids)
    return next((at for at, (token, rival) in enumerate(pairs) if token != rival), None)


def check_json(result: Result) -> tuple[bool | None, str]:
    """Whether all the JSON in a reply parses, or None if it has none; and the same in words."""
    if result.valid is not None:
        return (True, "JSON fits the schema") if result.valid else _parses(result, "JSON parses, but fails the schema")
    return _parses(result, "JSON parses")


def _parses(result: Result, success: str) -> tuple[bool | None, str]:
    blocks = [result.text[span.start : span.end] for span in result.spans if span.mode == "json"]
    if not blocks:
        return None, "no JSON"
    try:
        for block in blocks:
            _parse_documents(block)
    except (ValueError, RecursionError) as error:
        return False, f"JSON does not parse: {getattr(error, 'msg', error)}".removesuffix(" starting at")
    return True, success


def _parse_documents(block: str) -> None:
    """Parses each JSON document of a block, and raises ValueError at the first that is not valid."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a number")

    def skip_wrapping(at: int) -> int:
        found = _WRAPPING.match(block, at)
        return found.end() if found else at

    block = re.sub(r"(?m)^[ \t]*(?:>[ \t]?)+", "", block)  # a fence may stand in a quotation
    decoder = json.JSONDecoder(parse_constant=refuse)
    at = skip_wrapping(0)
    while True:
        _, end = decoder.raw_decode(block, at)
        at = skip_wrapping(end)
        if at >= len(block):
            return


def comparison_view(columns: Sequence[Column]) -> Group:
    """Shows replies side by side. The first is the baseline, from which the others are marked as parting."""
    table = Table(box=box.SQUARE, expand=True)
    for column in columns:
        options = "".join(f"\n{name}={visible(str(value)):.60}" for name, value in column.options.items())
        table.add_column(Text.assemble(column.name, (options, "not bold")), ratio=1, overflow="fold")
    table.add_row(*(_marked(column, columns[0]) for column in columns), end_section=True)
    table.add_row(*map(_summary, columns))
    return Group(table, *(Text(line) for line in _partings(columns)))


def _marked(column: Column, baseline: Column) -> Text:
    if parting(column, baseline) is None:
        return Text(visible(column.result.text))
    shared = len(os.path.commonprefix([column.result.text, baseline.result.text]))
    head = visible(column.result.text[:shared])
    tail = visible(column.result.text[shared:])
    return Text.assemble((head, "dim"), ("▶", "bold yellow"), tail)


def _summary(column: Column) -> Text:
    parses, words = check_json(column.result)
    if parses is None:
        style = "dim"
    elif parses and column.result.valid is not False:
        style = "green"
    else:
        style = "red"
    ending = f"{len(column.result.token_ids)} tokens, {ENDINGS[column.result.finish_reason]}\n"
    changes = ", ".join(map(change_text, column.result.changes))
    return Text.assemble(ending, (words, style), (changes and f"\nnot the model's own: {changes}", "yellow"))


def _partings(columns: Sequence[Column]) -> Iterator[str]:
    for one, other in itertools.combinations(columns, 2):
        at = parting(one, other)
        if at is None:
            yield f"{other.name} is the same as {one.name}."
        else:
            context = one.text_of(0, at)[-_EXCERPT_CHARACTERS:]
            place = f"token {at}, after {quoted(context)}" if at else "the first token"
            yield f"{other.name} parts from {one.name} at {place}: {_next(other, at)} for {_next(one, at)}."


def _next(column: Column, at: int) -> str:
    text = column.text_of(at, at + _EXCERPT_TOKENS)
    return quoted(text) if text else "the end"


@dataclass
class MethodTotals:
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
        words = WORD.findall(result.text.lower())
        grams = list(zip(words, words[1:], words[2:], words[3:], strict=False))
        parses = check_json(result)[0]
        self.replies += 1
        self.tokens += len(result.token_ids)
        self.loops += bool(find_loops(result.text, prompt, truncated=result.finish_reason == "length"))
        self.four_grams += len(grams)
        self.repeated_four_grams += len(grams) - len(set(grams))
        # JSON that a penalty broke past recognition still counts against it.
        self.with_json += parses is not None or result.valid is False or check_json(baseline)[0] is not None
        self.valid_json += bool(parses) and result.valid is not False
        self.changed += result.text != baseline.text


def scoreboard_view(scores: list[MethodTotals]) -> Group:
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
